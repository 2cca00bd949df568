"""Panda's pre-training on PILArNet-M: Sonata on particle traces, with a linear probe on their five classes.

Set $PILARNET_DATA_ROOT_V2, or pass --options data_root=<folder>. On one card, add batch_size=4
gradient_accumulation_steps=12, which is the same batch. panda/semseg then takes the run as weight=<its folder>.
"""

seed = 0
epoch = 100
batch_size = 48
clip_grad = 3.0
enable_amp = True
amp_dtype = "bfloat16"
matmul_precision = "high"
data_root = None
revision = "v2"
lr = 2.6e-3
layer_decay = 0.9
grid_size = 0.001
validate_every = 1000
names = ["shower", "track", "michel", "delta", "led"]
depths = (3, 3, 3, 9, 3)

model = dict(
    type="Sonata-v1m1",
    backbone=dict(
        type="PT-v3m2",
        in_channels=4,
        order=("hilbert", "hilbert-trans", "z", "z-trans"),
        enc_depths=depths,
        enc_channels=(48, 96, 192, 384, 512),
        enc_num_head=(3, 6, 12, 24, 32),
        enc_patch_size=(256,) * 5,
        layer_scale=1e-5,
        enc_mode=True,
        mask_token=True,
    ),
    teacher_custom=dict(drop_path=0.0),
    head_in_channels=192 + 384 + 512,
    head_embed_channels=256,
    num_local_view=6,
    mask_size_start=0.01,
    mask_size_base=0.075,
    mask_ratio_start=0.5,
    mask_ratio_base=0.9,
    mask_jitter=grid_size / 2,
    momentum_base=0.994,
    match_max_r=2 * grid_size,
)

# Each block learns more slowly than the next one.
blocks = [f"enc{stage}.block{number}." for stage, depth in enumerate(depths) for number in range(depth)]
param_dicts = [dict(keyword=block, lr=lr * layer_decay**place) for place, block in enumerate(reversed(blocks))]
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.04)
scheduler = dict(
    type="OneCycleLR",
    max_lr=[lr, *(group["lr"] for group in param_dicts)],
    pct_start=0.05,
    div_factor=10.0,
    final_div_factor=1000.0,
)

normalize = dict(type="NormalizeCoord", center=[384, 384, 384], scale=384 * 3**0.5)  # The detector fits the unit ball.
moving = [
    dict(type="CenterShift", axes=("x", "y", "z")),
    *(dict(type="RandomRotate", axis=axis, center=[0, 0, 0], p=0.8) for axis in "zxy"),
    dict(type="RandomFlip", axes=("x", "y", "z")),
    dict(type="RandomJitter", sigma=grid_size / 4, clip=grid_size),
]
view_keys = [f"{view}_{key}" for view in ("global", "local") for key in ("coord", "origin_coord", "offset")]
viewing = [
    normalize,
    dict(type="RandomScale", scale=[0.9, 1.1]),
    dict(type="GridSample", grid_size=grid_size, sum_keys=("energy",)),
    dict(type="LogTransform"),
    dict(type="Copy", keys_dict=dict(coord="origin_coord")),
    dict(
        type="MultiViewGenerator",
        view_keys=("coord", "origin_coord", "energy"),
        local_view_num=6,
        max_size=30_000,
        global_shared_transform=[dict(type="MultiplicativeRandomJitter", p=0.8)],
        global_transform=moving,
        local_transform=moving,
    ),
    dict(type="ToTensor"),
    dict(type="Update", keys_dict=dict(grid_size=grid_size)),
    dict(
        type="Collect",
        keys=["grid_size", *view_keys],
        offset_keys_dict={},
        global_feat_keys=("global_coord", "global_energy"),
        local_feat_keys=("local_coord", "local_energy"),
    ),
]
probing = [
    normalize,
    dict(type="LogTransform"),
    dict(type="GridSample", grid_size=grid_size, return_grid_coord=True),
    dict(type="Copy", keys_dict=dict(segment_motif="segment")),
    dict(type="ToTensor"),
    dict(type="Collect", keys=("coord", "grid_coord", "segment"), feat_keys=("coord", "energy")),
]
events = dict(type="PILArNetH5Dataset", data_root=data_root, revision=revision, energy_threshold=0.13)
data = dict(
    num_classes=len(names),
    names=names,
    train=dict(events, split="train", max_len=1_000_000, transform=viewing),
    val=dict(events, split="val", max_len=500, transform=probing),
)

# The probe weighs each class by one over its share of the points.
class_shares = (0.368, 0.389, 0.0065, 0.0176, 0.219)
probe = dict(criteria=[dict(type="CrossEntropyLoss", weight=[1 / share for share in class_shares])])

hooks = [
    dict(type="WeightDecayExclusion"),
    dict(type="CheckpointLoader"),
    dict(type="DtypeOverrider", class_patterns=["LayerNorm"]),
    dict(type="WeightDecayScheduler", base_value=0.04, final_value=0.2),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="PrototypeUsageLogger"),
    dict(type="FeatureStdMonitor"),
    dict(type="PretrainEvaluator", every_n_steps=validate_every, train_config=probe),
    dict(type="DrawFeatures", every_n_steps=validate_every),
    dict(type="CheckpointSaver", every_n_steps=validate_every),
]
