"""Text to video on a folder of your videos. Needs the `video` extra, and for `pretrained` the `diffusion` extra too.

A video's caption is in the .txt file of the same name. `videos` may also be a CSV or JSON Lines list, or tar shards.
Without that option, the run trains on generated clips. Grids of samples appear in run/samples.

As it stands, this trains a small network from scratch, on a laptop. To fine-tune Wan or Cosmos with LoRA on a GPU, add
pretrained=Wan-AI/Wan2.1-T2V-1.3B-Diffusers, and afterwards run `pimm export run adapter --adapter`.

pimm train config.py --options save_path=run videos=FOLDER
"""

from pimm.config import has_bfloat16, has_gpu
from pimm.datasets.synthetic import write_moving_squares

videos = None
pretrained = None  # A diffusers pipeline: its name on the hub, or its folder.
caption = ""  # For the videos that have none.
prompts = None  # A list of your own, to draw beside the held-out captions.
holdout = 0.1  # Without a val/ folder, this share of the files is kept for validation. With a single file, set 0.
held_out = None  # Or this number of files.

frames = 17 if pretrained else 5  # Wan and Cosmos take 1 plus a multiple of 4.
resolution = (480, 832) if pretrained else (32, 32)  # Height and width, or one side.
fps = 16 if pretrained else 6  # Clips are resampled to this rate. None takes every frame.
buckets = bool(pretrained)  # Files keep their aspect ratio, within that area. Short videos and images count too.

seed = 0
max_iter = 600
batch_size = 1 if pretrained else 8
num_worker = 4 if has_gpu() else 1
lr = 1e-4 if pretrained else 3e-3
clip_grad = 1.0

if pretrained:
    half_precision = "bfloat16" if has_bfloat16() else "float16"
    model = dict(
        type="DiffusersDenoiser",
        pretrained=pretrained,
        lora=dict(r=16, lora_alpha=16),  # None trains all weights. Then take an lr near 1e-5.
        dtype=half_precision if has_gpu() else "float32",
        quantize=None,  # "4bit" or "8bit" shrinks the frozen network.
        gradient_checkpointing=True,
        recipe=dict(),  # Wan 2.2 A14B needs expert="high" or "low". The reference has the other keys.
    )
else:
    enable_amp = has_bfloat16()
    if enable_amp:
        amp_dtype = "bfloat16"
    model = dict(
        type="PreconditionedDenoiser",
        scaling="rectified_flow",
        backbone=dict(type="SmallDiffusionUNet", in_channels=3, channels=(16, 32, 48), text_dim=32, temporal=True),
        text_encoder=dict(type="HashedWordEncoder", dim=32),
        condition=dict(text="t5_text_embeddings", text_mask="t5_text_mask"),
        log_sigma_mean=0.8,  # The layout of a scene is decided at high noise, so train there.
    )
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

clips = dict(
    type="VideoFiles",
    path=videos or write_moving_squares(),
    holdout=holdout if held_out is None else held_out,
    num_video_frames=frames,
    height=resolution if isinstance(resolution, int) else resolution[0],
    width=resolution if isinstance(resolution, int) else resolution[1],
    fps=fps,
    buckets=buckets,
    caption=caption,
    cache="auto",  # A pretrained model's captions are embedded once, so its text encoder needs no GPU memory.
)
evaluate = clips["holdout"] != 0
data = dict(train=dict(clips, split="train", clips_per_video=64))  # Each clip starts at random.
if evaluate:
    data["val"] = dict(clips, split="val", clips_per_video=4, random_start=False)

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="ModelEMA"),
    dict(type="ValLossComputation", every_n=100, max_eval_samples=16, select_best=True, run_at_start=True),
    dict(type="EveryNDrawSample", every_n=200, guidance=[0, 3], num_sampling_step=18, fps=fps or 16, prompts=prompts),
    dict(type="CheckpointSaver", every_n_steps=100),
]
