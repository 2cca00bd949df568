"""A class-conditional diffusion model of handwritten digits, with a validation loss and sample grids."""

_base_ = ["../_base_/default_runtime.py"]

seed = 0
max_iter = 2000
batch_size = 64
num_worker = 0
lr = 3e-3
clip_grad = 1.0

model = dict(
    type="PreconditionedDenoiser",
    backbone=dict(type="SmallDiffusionUNet", in_channels=1, channels=(32, 48), num_classes=10),
    condition=dict(label="category"),
    num_classes=10,
    log_sigma_mean=-0.4,
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.05)

data = dict(
    train=dict(type="DigitsImages", split="train"),
    val=dict(type="DigitsImages", split="val"),
)
test = None

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="ModelEMA"),
    dict(
        type="ValLossComputation",
        every_n=200,
        batch_size=128,
        max_eval_samples=None,
        select_best=True,
        run_at_start=True,
    ),
    dict(type="EveryNDrawSample", every_n=500, n_viz_sample=10, guidance=[0, 1, 3]),
    dict(type="CheckpointSaver"),
]
