"""Five classes of particle traces in PILArNet-M, with the model and schedule of Panda's fine-tuning.

Set $PILARNET_DATA_ROOT_V2, or pass --options data_root=<folder>. To start from Panda's pretrained encoder, add
weight=<checkpoint>. From scratch, add encoder_scale=1.
"""

seed = 0
epoch = 20
batch_size = 48
enable_amp = True
amp_dtype = "bfloat16"
matmul_precision = "high"
data_root = None
revision = "v2"
lr = 2.6e-3
layer_decay = 0.9
encoder_scale = 0.05
validate_every = 1000
names = ["shower", "track", "michel", "delta", "led"]
depths = dict(enc=(3, 3, 3, 9, 3), dec=(2, 2, 2, 2))

model = dict(
    type="DefaultSegmentorV2",
    num_classes=len(names),
    backbone_out_channels=64,
    backbone=dict(
        type="PT-v3m2",
        in_channels=4,
        order=("hilbert", "hilbert-trans", "z", "z-trans"),
        enc_depths=depths["enc"],
        enc_channels=(48, 96, 192, 384, 512),
        enc_num_head=(3, 6, 12, 24, 32),
        enc_patch_size=(256,) * 5,
        dec_depths=depths["dec"],
        dec_channels=(64, 96, 192, 384),
        dec_num_head=(4, 6, 12, 24),
        dec_patch_size=(256,) * 4,
        layer_scale=0.0,
    ),
    criteria=[dict(type="CrossEntropyLoss"), dict(type="LovaszLoss", loss_weight=0.05)],
)

# Each block learns more slowly than the next one in this list, and the pretrained encoder more slowly still.
blocks = [
    f"{half}{stage}.block{i}." for half in depths for stage, depth in enumerate(depths[half]) for i in range(depth)
]
param_dicts = [
    dict(keyword=block, lr=lr * layer_decay ** (len(blocks) - 1 - place) * (encoder_scale if "enc" in block else 1))
    for place, block in enumerate(blocks)
]
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.04)
scheduler = dict(
    type="OneCycleLR",
    max_lr=[lr, *(group["lr"] for group in param_dicts)],
    pct_start=0.05,
    div_factor=10.0,
    final_div_factor=1000.0,
)

prepare = [
    dict(type="NormalizeCoord", center=[384, 384, 384], scale=384 * 3**0.5),  # The detector fits the unit ball.
    dict(type="LogTransform"),
    dict(type="GridSample", grid_size=0.001, return_grid_coord=True),
]
augment = [*(dict(type="RandomRotate", axis=axis, center=[0, 0, 0], p=0.8) for axis in "zxy"), dict(type="RandomFlip")]
finish = [
    dict(type="Copy", keys_dict={"segment_motif": "segment"}),
    dict(type="ToTensor"),
    dict(type="Collect", keys=("coord", "grid_coord", "segment"), feat_keys=("coord", "energy")),
]
events = dict(type="PILArNetH5Dataset", data_root=data_root, revision=revision, energy_threshold=0.13)
data = dict(
    num_classes=len(names),
    names=names,
    train=dict(events, split="train", max_len=1_000_000, transform=prepare + augment + finish),
    val=dict(events, split="val", max_len=1000, transform=prepare + finish),
    test=dict(events, split="test", max_len=1000, transform=prepare + finish),
)
test = dict(type="SemSegTester")

hooks = [
    dict(type="WeightDecayExclusion"),
    dict(type="CheckpointLoader", keywords="module.student.backbone", replacement="module.backbone"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SemSegEvaluator", every_n_steps=validate_every, write_cls_iou=True),
    dict(type="CheckpointSaver", evaluator_every_n_steps=validate_every),
    dict(type="PreciseEvaluator"),
]
