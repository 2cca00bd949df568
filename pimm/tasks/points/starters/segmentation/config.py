"""Point Transformer V3 on labelled scans, small enough for a laptop.

Put your PLY, LAS, LAZ, NPZ or HDF5 files in a folder, or in its train/ and val/, and give it as data_root. Without
that option, the run trains on generated rooms.

pimm train --config-file config.py --options save_path=run data_root=FOLDER
pimm predict run SCAN --output predictions --color
"""

from pathlib import Path

from pimm.datasets.points.survey import survey
from pimm.datasets.synthetic import write_room_scans

data_root = None
fields = None  # For unusual field names, as in dict(segment="class_id", color=("r", "g", "b")).
ignored_codes = [-1]  # The labels of points that nobody has classified. In LAS files those are often 0 and 1.

seed = 0
max_iter = 300
batch_size = 2
tile_points = 20_000  # Sets the memory. A GPU takes 100,000 or more.
num_worker = 0
lr = 5e-3

folder = data_root or write_room_scans()
train_split = "train" if Path(folder, "train").expanduser().is_dir() else "."
evaluate = Path(folder, "val").expanduser().is_dir()
test_split = "test" if Path(folder, "test").expanduser().is_dir() else "val" if evaluate else train_split

# The classes, the features and the size of a voxel follow the files. Any of them may be set by hand instead.
found = survey(folder, [train_split, "val"] if evaluate else [train_split], fields)
codes = [code for code in found.codes if code not in ignored_codes]
if len(codes) < 2:
    raise ValueError(f"The scans have the labels {found.codes}, and training needs two classes. See `fields`.")
names = [f"label {code}" for code in codes]
label_map = {code: number for number, code in enumerate(codes)} | dict.fromkeys(ignored_codes, -1)
num_classes = max(label_map.values()) + 1
features = found.features
grid_size = float(f"{2.5 * found.spacing:.2g}")
del found

model = dict(
    type="DefaultSegmentorV2",
    num_classes=num_classes,
    backbone_out_channels=32,
    backbone=dict(
        type="PT-v3m2",
        in_channels=sum(features.values()),
        order=("z", "z-trans", "hilbert", "hilbert-trans"),
        stride=(2, 2, 2),
        enc_depths=(1, 1, 2, 2),
        enc_channels=(32, 32, 64, 128),
        enc_num_head=(2, 2, 4, 8),
        enc_patch_size=(64, 64, 64, 64),
        dec_depths=(1, 1, 1),
        dec_channels=(32, 32, 64),
        dec_num_head=(2, 2, 4),
        dec_patch_size=(64, 64, 64),
        drop_path=0.1,
    ),
    criteria=[dict(type="CrossEntropyLoss"), dict(type="LovaszLoss")],
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.02)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.1)

scans = dict(
    type="PointCloudFiles",
    data_root=folder,
    fields=fields,
    label_map=label_map,
    tile_points=tile_points,
)
grid = dict(type="GridSample", grid_size=grid_size, return_grid_coord=True)
scaling = [dict(type="NormalizeCoord", center=[0, 0, 0], scale=30 * grid_size), dict(type="NormalizeColor")]
thinning = [dict(type="CenterShift"), dict(type="Copy"), dict(grid, return_inverse=True), *scaling]


def collect(*keys: str) -> list[dict]:
    return [dict(type="ToTensor"), dict(type="Collect", keys=("coord", "grid_coord", *keys), feat_keys=list(features))]


data = dict(
    num_classes=num_classes,
    names=names,
    train=dict(
        scans,
        split=train_split,
        transform=[
            dict(type="CenterShift"),
            dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=0.8),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip"),
            dict(type="ChromaticTranslation"),
            grid,
            *scaling,
            *collect("segment"),
        ],
    ),
    val=dict(scans, split="val", transform=[*thinning, *collect("segment", "origin_segment", "inverse")]),
    test=dict(
        scans, split=test_split, transform=thinning, test_mode=True, test_cfg=dict(post_transform=collect("index"))
    ),
)
test = dict(type="SemSegTester")

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SemSegEvaluator", every_n_steps=50),
    dict(type="DrawClouds", every_n_steps=50),
    dict(type="CheckpointSaver"),
]
