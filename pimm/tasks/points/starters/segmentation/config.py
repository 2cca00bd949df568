"""Point Transformer V3 on labelled scans: LAS, LAZ, PLY, PCD, E57, NPZ, HDF5 or text files.

Give their folder as data_root. It may have train/, val/ and test/. Without it, the run trains on generated rooms.

pimm train config.py --options save_path=run data_root=FOLDER
pimm test run
pimm predict run SCANS --output classified --field classification --preview
"""

from pimm.config import has_bfloat16, has_gpu
from pimm.datasets.points.survey import survey
from pimm.datasets.synthetic import write_room_scans

data_root = None
fields = None  # Unusual field names and further features, as in dict(segment="class_id", echo="return_number").
ignored_codes = None  # The codes not to train on. By default 0 and 1 in LAS files, and always -1.
unit = None  # For files that state none: "m", "cm", "mm", "ft", "us-ft" or "degree". By default metres.
holdout = 0.1  # Without val/, this share of the points is held out, as whole areas.
weight = None  # A run to start from. Its backbone, classes, features and voxel size are kept.

seed = 0
device = "auto"
on_gpu = has_gpu() and device != "cpu"
max_iter = 3000 if on_gpu else 300
batch_size = 8 if on_gpu else 2
tile_points = 80_000 if on_gpu else 20_000  # With batch_size, this sets the memory.
num_worker = 8 if on_gpu else 0
enable_amp = on_gpu and has_bfloat16()
if enable_amp:
    amp_dtype = "bfloat16"
lr = 5e-3

# These follow the files, and the run remembers them. Any of them may be set by hand instead.
folder = data_root or write_room_scans()
found = survey(folder, fields=fields, unit=unit, ignored_codes=ignored_codes, holdout=holdout, weight=weight)
label_map = found.label_map
names = found.names(label_map)
class_weights = found.class_weights(label_map)  # Rare classes weigh more. None weighs all points alike.
features = found.features
grid_size = found.grid_size
num_classes = found.num_classes(label_map)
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
    type="DefaultSegmentorV2",
    num_classes=num_classes,
    backbone_out_channels=backbone["dec_channels"][0],
    backbone=backbone,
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
thinning = [dict(type="RobustCenterShift"), dict(type="Copy"), dict(grid, return_inverse=True), *scaling]


def collect(*keys: str) -> list[dict]:
    return [dict(type="ToTensor"), dict(type="Collect", keys=("coord", "grid_coord", *keys), feat_keys=list(features))]


data = dict(
    num_classes=num_classes,
    names=names,
    train=dict(scans, **found.train, transform=[*augmenting, *collect("segment")]),
    # `pimm predict` prepares new scans in the same way.
    test=dict(scans, **found.test, transform=thinning, test_mode=True, test_cfg=dict(post_transform=collect("index"))),
)
if found.val is not None:
    data["val"] = dict(scans, **found.val, transform=[*thinning, *collect("segment", "origin_segment", "inverse")])
test = dict(type="SemSegTester")

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SemSegEvaluator", every_n_steps=250 if on_gpu else 50),
    dict(type="DrawClouds", every_n_steps=250 if on_gpu else 50),
    dict(type="CheckpointSaver"),
]
del found, backbone
