"""Text to video on clips of moving squares. The clips are written once, as MP4 files in the cache folder.

For your own clips, put them with their prompts in train/ and val/, and pass --options data_root=<that folder>.
"""

from pimm.datasets.synthetic import write_moving_squares

_base_ = ["../_base_/default_runtime.py"]

seed = 0
max_iter = 1000
batch_size = 8
num_worker = 0
lr = 3e-3
clip_grad = 1.0
data_root = write_moving_squares()

model = dict(
    type="PreconditionedDenoiser",
    scaling="rectified_flow",
    backbone=dict(type="SmallDiffusionUNet", in_channels=3, channels=(16, 32, 48), text_dim=32, temporal=True),
    text_encoder=dict(type="HashedWordEncoder", dim=32, buckets=1024),
    condition=dict(text="t5_text_embeddings", text_mask="t5_text_mask"),
    clip_size=(4, 16, 16),  # Frames, height and width. The datasets follow it.
    log_sigma_mean=0.8,  # Where a square lies is decided at high noise, so train there.
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.05)

data = dict(
    train=dict(type="PromptVideoItemDataset", path=f"{data_root}/train"),
    val=dict(type="PromptVideoItemDataset", path=f"{data_root}/val"),
)
test = None

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="ModelEMA"),
    dict(type="ValLossComputation", every_n=100, batch_size=16, select_best=True, run_at_start=True),
    dict(type="EveryNDrawSample", every_n=500, guidance=[0, 3], num_sampling_step=18, fps=4),
    dict(type="CheckpointSaver"),
]
