"""A small model on full-size videos, where decoding is slower than the step, and replay hides that.

Each decoded clip is a little larger and twice as long as the model's, and gives eight crops. replay=False turns it off.

pimm train configs/video/replay.py --options save_path=run videos=FOLDER
"""

_base_ = ["../_base_/default_runtime.py"]

videos = "videos"
replay = True

seed = 0
max_iter = 1000
batch_size = 4
num_worker = 1
lr = 3e-3
clip_grad = 1.0

model = dict(
    type="PreconditionedDenoiser",
    scaling="rectified_flow",
    backbone=dict(type="SmallDiffusionUNet", in_channels=3, channels=(16, 32, 48), temporal=True),
    log_sigma_mean=0.8,
)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

clips = dict(type="VideoFiles", path=videos, caption="", clips_per_video=1000)
if replay:
    crops = dict(nt=2, nh=2, nw=2, output_length=4, output_height=32, output_width=32)
    data = dict(
        train=dict(clips, num_video_frames=8, height=40, width=40),
        # With concat_size=4 the clips are cached one by one, so a batch seldom holds two crops of the same clip.
        replay=dict(cache_size=128, concat_size=4, augment=dict(type="generate_multiple_video_batches", **crops)),
    )
else:
    data = dict(train=dict(clips, num_video_frames=4, height=32, width=32))
test = None

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="CheckpointSaver", every_n_steps=500),
]
