"""Fine-tunes the CIFAR-10 model of DDPM with LoRA, on frames of your videos. It downloads the model (140 MB).

pimm train configs/video/ddpm_frames.py --options save_path=run videos=FOLDER
"""

_base_ = ["../_base_/default_runtime.py"]

videos = "videos"

seed = 0
max_iter = 150
batch_size = 4
lr = 1e-3
clip_grad = 1.0

lora = dict(r=8, lora_alpha=8, target_modules=["conv1", "conv2", "to_q", "to_k", "to_v", "to_out.0"])
model = dict(type="DiffusersDenoiser", pretrained="google/ddpm-cifar10-32", lora=lora)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.0)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

# The model asks for single frames of 32 x 32. For a folder of pictures, take ImageFiles.
data = dict(train=dict(type="VideoFiles", path=videos, caption="", clips_per_video=200))
test = None

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="ModelEMA"),
    dict(type="EveryNDrawSample", every_n=150, run_at_start=True, n_viz_sample=8, guidance=[0], num_sampling_step=12),
    dict(type="CheckpointSaver", every_n_steps=50),
]
