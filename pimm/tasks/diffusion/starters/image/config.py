"""Text to image on a folder of your pictures. For `pretrained` it needs the `diffusion` extra.

A picture's caption is in the .txt file of the same name. `images` may also be a CSV or JSON Lines list, or tar shards.
Without that option, the run trains on generated pictures. Grids of samples appear in run/samples.

As it stands, this trains a small network from scratch, on a laptop. To fine-tune Stable Diffusion, SDXL or Flux with
LoRA on a GPU, add pretrained=stabilityai/stable-diffusion-xl-base-1.0, and afterwards run
`pimm export run adapter --adapter`.

pimm train config.py --options save_path=run images=FOLDER
"""

from pimm.config import has_bfloat16, has_gpu
from pimm.datasets.synthetic import write_coloured_squares

images = None
pretrained = None  # A diffusers pipeline: its name on the hub, or its folder.
caption = ""  # For the pictures that have none.
prompts = None  # A list of your own, to draw beside the held-out captions.
holdout = 0.1  # Without a val/ folder, this share of the files is kept for validation. With a single file, set 0.

resolution = (None, None) if pretrained else (32, 32)  # Height and width, or one side. None is the pipeline's.
buckets = bool(pretrained)  # Pictures keep their aspect ratio, within that area.
flip = False  # Mirrors half of them. That spoils lettering, and captions that say left or right.

seed = 0
max_iter = 1000
batch_size = 1 if pretrained else 16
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
    )
else:
    enable_amp = has_bfloat16()
    if enable_amp:
        amp_dtype = "bfloat16"
    model = dict(
        type="PreconditionedDenoiser",
        scaling="rectified_flow",
        backbone=dict(type="SmallDiffusionUNet", in_channels=3, channels=(16, 32, 48), text_dim=32),
        text_encoder=dict(type="HashedWordEncoder", dim=32),
        condition=dict(text="t5_text_embeddings", text_mask="t5_text_mask"),  # Cosmos's names for the encoded text.
        log_sigma_mean=0.8,  # The layout of a picture is decided at high noise, so train there.
    )
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

pictures = dict(
    type="ImageFiles",
    path=images or write_coloured_squares(),
    holdout=holdout,
    height=resolution if isinstance(resolution, int) else resolution[0],
    width=resolution if isinstance(resolution, int) else resolution[1],
    buckets=buckets,
    caption=caption,
    cache="auto",  # A pretrained model's captions are embedded once, so its text encoders need no GPU memory.
)
evaluate = holdout > 0
# Each epoch starts the loader's workers anew, so a small folder is gone through many times in one.
training = dict(pictures, split="train", transform=[dict(type="RandomFlip")] if flip else None)
data = dict(train=dict(type="ConcatDataset", datasets=[training], loop=16))
if evaluate:
    data["val"] = dict(pictures, split="val")

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="ModelEMA"),
    dict(type="ValLossComputation", every_n=100, max_eval_samples=32, select_best=True, run_at_start=True),
    # Guidance 0 is none, so 3 is diffusers' guidance_scale=4.
    dict(type="EveryNDrawSample", every_n=250, guidance=[0, 3], num_sampling_step=18, prompts=prompts),
    dict(type="CheckpointSaver", every_n_steps=100),
]
