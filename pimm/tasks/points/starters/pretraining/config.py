"""Pre-trains Point Transformer V3 on scans without labels, by Sonata's self-distillation.

Give their folder as data_root. Without it, the run trains on generated rooms. The segmentation and instances starters
then take the run as weight=run.

pimm train config.py --options save_path=run data_root=FOLDER
pimm report run
"""

from pimm.config import has_bfloat16, has_gpu
from pimm.datasets.points.survey import survey
from pimm.datasets.synthetic import write_room_scans

data_root = None
fields = None  # Unusual field names and further features, as in dict(echo="return_number").
unit = None  # For files that state none: "m", "cm", "mm", "ft", "us-ft" or "degree". By default metres.
holdout = 0.02  # Without val/, this share of the points is kept for the pictures of the features.

seed = 0
device = "auto"
on_gpu = has_gpu() and device != "cpu"
max_iter = 10_000 if on_gpu else 300
batch_size = 8 if on_gpu else 2  # gradient_accumulation_steps gives exactly a larger batch.
tile_points = 80_000 if on_gpu else 20_000
num_worker = 8 if on_gpu else 0
enable_amp = on_gpu and has_bfloat16()
if enable_amp:
    amp_dtype = "bfloat16"
lr = 2e-3
clip_grad = 3.0

# These follow the files, and the run remembers them.
folder = data_root or write_room_scans()
unlabelled = dict(fields or {}, segment=None, instance=None)
found = survey(folder, fields=unlabelled, unit=unit, holdout=holdout, labelled=False)
features = found.features
grid_size = found.grid_size
evaluate = found.val is not None
voxel = 1 / 30  # A voxel's side after `scaling`.

channels = (32, 32, 64, 128)
model = dict(
    type="Sonata-v1m1",
    backbone=dict(
        type="PT-v3m2",
        in_channels=sum(features.values()),
        order=("z", "z-trans", "hilbert", "hilbert-trans"),
        stride=(2, 2, 2),
        enc_depths=(1, 1, 2, 2),
        enc_channels=channels,
        enc_num_head=(2, 2, 4, 8),
        enc_patch_size=(64, 64, 64, 64),
        drop_path=0.1,
        enc_mode=True,
        mask_token=True,
    ),
    teacher_custom=dict(drop_path=0.0),
    up_cast_level=1,
    head_in_channels=sum(channels[-2:]),
    head_hidden_channels=1024 if on_gpu else 256,
    head_embed_channels=128 if on_gpu else 64,
    head_num_prototypes=1024 if on_gpu else 256,
    mask_size_start=3 * voxel,
    mask_size_base=8 * voxel,
    mask_jitter=voxel / 2,
    match_max_r=6 * voxel,
    momentum_base=0.994 if on_gpu else 0.98,
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.04)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.05, div_factor=10.0, final_div_factor=1000.0)

scans = dict(
    type="PointCloudFiles",
    data_root=folder,
    fields=unlabelled,
    unit=unit,
    record=found.record,
    tile_points=tile_points,
    tile_size=4096 * grid_size,
)
scaling = [
    dict(type="RobustCenterShift"),
    dict(type="GridSample", grid_size=grid_size, return_grid_coord=True),
    dict(type="NormalizeCoord", center=[0, 0, 0], scale=30 * grid_size),
    dict(type="NormalizeFeatures", ranges=found.ranges),
]
recolouring = [
    dict(type="RandomColorJitter", brightness=0.4, contrast=0.4, saturation=0.2, hue=0.02, p=0.8),
    dict(type="NormalizeColor"),
]
moving = [
    dict(type="CenterShift", apply_z=False),
    dict(type="RandomScale", scale=[0.9, 1.1]),
    dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=0.8),
    dict(type="RandomFlip"),
    dict(type="RandomJitter", sigma=voxel / 4, clip=voxel),
]
viewing = [
    dict(type="Copy", keys_dict=dict(coord="origin_coord")),
    dict(
        type="MultiViewGenerator",
        view_keys=["origin_coord", *features],
        global_shared_transform=recolouring,
        global_transform=moving,
        local_transform=[*moving, *recolouring],
    ),
    dict(type="ToTensor"),
    dict(type="Update", keys_dict=dict(grid_size=voxel)),
    dict(
        type="Collect",
        keys=[
            "grid_size",
            *(f"{view}_{key}" for view in ("global", "local") for key in ("coord", "origin_coord", "offset")),
        ],
        offset_keys_dict={},
        global_feat_keys=[f"global_{key}" for key in features],
        local_feat_keys=[f"local_{key}" for key in features],
    ),
]
whole = [
    dict(type="NormalizeColor"),
    dict(type="ToTensor"),
    dict(type="Collect", keys=("coord", "grid_coord"), feat_keys=list(features)),
]

data = dict(train=dict(scans, **found.train, transform=[*scaling, *viewing]))
if found.val is not None:
    data["val"] = dict(scans, **found.val, transform=[*scaling, *whole])
del found

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="WeightDecayExclusion"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="PrototypeUsageLogger"),
    dict(type="FeatureStdMonitor"),
    dict(type="DrawFeatures", every_n_steps=500 if on_gpu else 50),
    dict(type="CheckpointSaver"),
]
