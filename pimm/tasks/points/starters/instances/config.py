"""Finds the objects in scans, such as single trees, with PointGroup on Point Transformer V3.

The scans need a field with an id for each object. Without data_root, the run trains on generated rooms.

pimm train config.py --options save_path=run data_root=FOLDER "fields={'instance':'treeID'}"
pimm predict run SCANS --output objects --preview
"""

from pimm.config import has_bfloat16, has_gpu
from pimm.datasets.points.survey import survey
from pimm.datasets.synthetic import write_room_scans

data_root = None
fields = None  # As in dict(instance="treeID"). Add segment=None for scans that have ids and no classes.
ignored_ids = [0]  # The ids of points that belong to no object, besides -1.
ignored_codes = None  # The codes not to train on. By default 0 and 1 in LAS files, unless they hold the objects.
unit = None  # For files that state none: "m", "cm", "mm", "ft", "us-ft" or "degree". By default metres.
holdout = 0.1  # Without val/, this share of the points is held out, as whole areas.
weight = None  # A run to start from. Its backbone, classes, features and voxel size are kept.

seed = 0
device = "auto"
on_gpu = has_gpu() and device != "cpu"
max_iter = 3000 if on_gpu else 400
batch_size = 8 if on_gpu else 2
tile_points = 80_000 if on_gpu else 20_000  # With batch_size, this sets the memory.
num_worker = 8 if on_gpu else 0
enable_amp = on_gpu and has_bfloat16()
if enable_amp:
    amp_dtype = "bfloat16"
lr = 5e-3

# These follow the files, and the run remembers them. Any of them may be set by hand instead.
folder = data_root or write_room_scans(instances=True)
found = survey(
    folder, fields=fields, unit=unit, ignored_codes=ignored_codes, holdout=holdout, weight=weight, instances=True
)
label_map = found.label_map
names = found.names(label_map)
class_weights = found.class_weights(label_map)  # Rare classes weigh more. None weighs all points alike.
features = found.features
grid_size = found.grid_size
num_classes = found.num_classes(label_map)
background = found.background(label_map)  # The classes that have no objects.
min_points = max(found.instance.voxels // 8, 3)  # The smallest object, in voxels.
cluster_thresh = round(found.instance.width / 6, 2)  # Predicted centres this close, in voxels, are one.
evaluate = found.val is not None

backbone = dict(
    type="PT-v3m2",
    in_channels=sum(features.values()),
    order=("z", "z-trans", "hilbert", "hilbert-trans"),
    stride=(2, 2, 2),
    enc_depths=(1, 1, 2, 2),
    enc_channels=(32, 32, 64, 128),
    enc_num_head=(2, 2, 4, 8),
    enc_patch_size=(64, 64, 64, 64),
    drop_path=0.1,
)
backbone = found.with_decoder(backbone)
model = dict(
    type="PG-v1m2",
    backbone=backbone,
    backbone_out_channels=backbone["dec_channels"][0],
    semantic_num_classes=num_classes,
    segment_ignore_index=background,
    voxel_size=1 / 30,  # After `scaling`.
    cluster_thresh=cluster_thresh,
    cluster_min_points=min_points,
    cluster_propose_points=0,
    cluster_density=min(min_points, 20),
    assign_leftovers=True,
    bias_norm="layer",
    criteria=[dict(type="CrossEntropyLoss", weight=class_weights)],
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.02)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.1)

scans = dict(
    type="PointCloudFiles",
    data_root=folder,
    fields=fields,
    unit=unit,
    record=found.record,
    label_map=label_map,
    ignored_ids=ignored_ids,
    tile_points=tile_points,
    tile_size=4096 * grid_size,
)
grid = dict(type="GridSample", grid_size=grid_size, return_grid_coord=True)
scaling = [
    dict(type="NormalizeCoord", center=[0, 0, 0], scale=30 * grid_size),
    dict(type="NormalizeColor"),
    dict(type="NormalizeFeatures", ranges=found.ranges),
]
augmenting = [
    dict(type="RobustCenterShift"),
    dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=0.8),
    dict(type="RandomScale", scale=[0.9, 1.1]),
    dict(type="RandomFlip"),
    dict(type="ChromaticTranslation"),
    grid,
    *scaling,
]
originals = dict(type="Copy", keys_dict=dict(segment="origin_segment", instance="origin_instance"))
thinning = [dict(type="RobustCenterShift"), originals, dict(grid, return_inverse=True), *scaling]


def collect(*keys: str) -> list[dict]:
    keys = ("coord", "grid_coord", "segment", "instance", "instance_centroid", *keys)
    parser = dict(type="InstanceParser", segment_ignore_index=background)
    return [parser, dict(type="ToTensor"), dict(type="Collect", keys=keys, feat_keys=list(features))]


# `pimm predict` prepares new scans in the same way.
scoring = [*thinning, *collect("origin_segment", "origin_instance", "inverse")]
data = dict(
    num_classes=num_classes,
    names=names,
    train=dict(scans, **found.train, transform=[*augmenting, *collect()]),
    test=dict(scans, **found.test, transform=scoring),
)
if found.val is not None:
    data["val"] = dict(scans, **found.val, transform=scoring)
test = dict(type="InsSegTester", segment_ignore_index=background, min_points=min_points)

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(test, type="InsSegEvaluator", every_n_steps=250 if on_gpu else 50),
    dict(type="DrawClouds", every_n_steps=250 if on_gpu else 50),
    dict(type="CheckpointSaver"),
]
del found, backbone
