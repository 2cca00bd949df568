"""Semantic segmentation of generated rooms, written once as folders of .npy files in the cache folder.

For your own clouds, pass --options data_root=<folder> "names=[...]".
"""

from pimm.datasets.synthetic import write_rooms

_base_ = ["../_base_/default_runtime.py"]

seed = 0
epoch = 30
eval_epoch = 6
batch_size = 4
num_worker = 0
lr = 1e-2
data_root = write_rooms()
names = ["floor", "wall", "table", "cabinet", "ball"]
grid_size = 0.12

model = dict(
    type="DefaultSegmentorV2",
    num_classes=len(names),
    backbone_out_channels=32,
    backbone=dict(type="VoxelPoolNet", in_channels=9, channels=32, grid_sizes=(0.3, 0.7)),
    criteria=[dict(type="CrossEntropyLoss", ignore_index=-1), dict(type="LovaszLoss", ignore_index=-1)],
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.02)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.1)

feat_keys = ("coord", "color", "normal")
data = dict(
    num_classes=len(names),
    ignore_index=-1,
    names=names,
    train=dict(
        type="DefaultDataset",
        split="train",
        data_root=data_root,
        transform=[
            dict(type="CenterShift", apply_z=True),
            dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=0.5),
            dict(type="RandomScale", scale=[0.9, 1.1]),
            dict(type="RandomFlip", p=0.5),
            dict(type="RandomJitter", sigma=0.005, clip=0.02),
            dict(type="ElasticDistortion", distortion_params=[[0.8, 0.2]]),
            dict(type="ChromaticTranslation", p=0.95, ratio=0.3),
            dict(type="GridSample", grid_size=grid_size, mode="train"),
            dict(type="SphereCrop", point_max=4000, mode="random"),
            dict(type="NormalizeColor"),
            dict(type="ToTensor"),
            dict(type="Collect", keys=("coord", "segment"), feat_keys=feat_keys),
        ],
    ),
    val=dict(
        type="DefaultDataset",
        split="val",
        data_root=data_root,
        transform=[
            dict(type="CenterShift", apply_z=True),
            dict(type="Copy", keys_dict={"segment": "origin_segment"}),
            dict(type="GridSample", grid_size=grid_size, mode="train", return_inverse=True),
            dict(type="NormalizeColor"),
            dict(type="ToTensor"),
            dict(type="Collect", keys=("coord", "segment", "origin_segment", "inverse"), feat_keys=feat_keys),
        ],
    ),
    test=dict(
        type="DefaultDataset",
        split="test",
        data_root=data_root,
        transform=[dict(type="CenterShift", apply_z=True), dict(type="NormalizeColor")],
        test_mode=True,
        test_cfg=dict(
            aug_transform=[
                [dict(type="RandomRotateTargetAngle", angle=[angle], center=[0, 0, 0], p=1)] for angle in (0, 0.5)
            ],
            voxelize=dict(type="GridSample", grid_size=grid_size, mode="test"),
            post_transform=[dict(type="ToTensor"), dict(type="Collect", keys=("coord", "index"), feat_keys=feat_keys)],
        ),
    ),
)
test = dict(type="SemSegTester", verbose=True)

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="ModelHook"),
    dict(type="IterationTimer", warmup_iter=2),
    dict(type="InformationWriter"),
    dict(type="SemSegEvaluator"),
    dict(type="CheckpointSaver"),
    dict(type="PreciseEvaluator", test_last=False),
]
