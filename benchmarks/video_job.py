"""Fine-tuning a video model from files: pimm beside a hand-written loop, and beside that loop under Accelerate.

The model is a small Wan pipeline with random weights, trained with LoRA and fused AdamW on clips with a random start.
The files are wide, upright and square, and each batch comes from one bucket. The loops are given pimm's shapes.
pimm logs every step to the console, JSONL and TensorBoard, and saves a checkpoint in every round. The loops do neither.
"""

import argparse
import os
import random
from functools import partial
from pathlib import Path

import torch

from benchmarks.footage import plain_clip, write_video
from benchmarks.harness import quiet_folder, report
from benchmarks.slices import logging_hooks, race

FRAMES = 9
BATCH = 2
FILE_SIZES = [(180, 320), (320, 180), (240, 240)] * 2
LORA = dict(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
OPTIMIZER = dict(lr=1e-4, weight_decay=0.01, fused=True)


def write_job(folder, width):
    import diffusers
    import transformers

    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=384, d_model=64, d_kv=32, d_ff=128, num_layers=1, num_heads=2)
    diffusers.WanPipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1),
        transformer=diffusers.WanTransformer3DModel(
            (1, 2, 2), 4, width // 4, text_dim=64, ffn_dim=4 * width, num_layers=4
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    ).save_pretrained(f"{folder}/wan")
    Path(folder, "videos").mkdir()
    for number, (height, width) in enumerate(FILE_SIZES):
        write_video(f"{folder}/videos/{number}.mp4", 100, height, width, number)


def pimm_settings(folder, side, cache=()):
    sizes = dict(num_video_frames=FRAMES, height=side, width=side, buckets=True)
    clips = dict(type="VideoFiles", path=f"{folder}/videos", **sizes, clips_per_video=1000)
    if cache:
        clips |= dict(cache=cache, random_start=False, clips_per_video=8)
    return dict(
        seed=0,
        max_iter=10**6,
        batch_size=BATCH,
        num_worker=0,
        clip_grad=1.0,
        model=dict(type="DiffusersDenoiser", pretrained=f"{folder}/wan", lora=LORA),
        optimizer=dict(type="AdamW", **OPTIMIZER),
        data=dict(train=clips),
    )


def run_pimm(folder, args, run, end_step, cache=()):
    from pimm.config import make_config
    from pimm.engines.train import build_trainer

    os.environ["PIMM_CACHE"] = f"{run}/cache"
    changes = dict(save_path=f"{run}/run", device="cpu", hooks=logging_hooks(lambda _: end_step(), args.steps))
    build_trainer(make_config(pimm_settings(folder, args.side, cache) | changes)).train()


class PlainClips(torch.utils.data.Dataset):
    def __init__(self, folder, side):
        from pimm.tasks.diffusion.data.buckets import Buckets, ClipShape
        from pimm.tasks.diffusion.models.protocol import ClipRules

        buckets = Buckets(True, ClipShape(FRAMES, side, side), ClipRules(frame_step=4, side_step=16))
        self.files = sorted(Path(folder).glob("*.mp4"))
        self.shapes = [buckets.shape_for(FRAMES, *size) for size in FILE_SIZES]

    def __getitem__(self, index):
        file = self.files[index]
        return plain_clip(file, *self.shapes[index], random.random()), file.with_suffix(".txt").read_text()

    def batches(self):
        """A batch sampler: the bucket of a random file, and random files of that bucket."""
        shapes = random.choices(self.shapes, k=10_000)
        members = {shape: [index for index, other in enumerate(self.shapes) if other == shape] for shape in self.shapes}
        return [random.choices(members[shape], k=BATCH) for shape in shapes]


def run_loop(folder, args, run, end_step, accelerates=False):
    import diffusers
    import peft

    random.seed(0)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(f"{folder}/wan")
    vae, network = pipeline.vae, pipeline.transformer.requires_grad_(False).train()
    network.add_adapter(peft.LoraConfig(**LORA))
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, **OPTIMIZER)
    clips = PlainClips(f"{folder}/videos", args.side)
    loader = torch.utils.data.DataLoader(clips, batch_sampler=clips.batches())
    backward, clip = torch.Tensor.backward, torch.nn.utils.clip_grad_norm_
    if accelerates:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        network, optimizer, loader = accelerator.prepare(network, optimizer, loader)
        backward, clip = accelerator.backward, accelerator.clip_grad_norm_
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, -1, 1, 1, 1)
    for video, captions in loader:
        with torch.no_grad():
            x0 = (vae.encode(video / 127.5 - 1).latent_dist.mode() - mean) / std
            captions = ["" if random.random() < 0.1 else caption for caption in captions]
            text, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False, max_sequence_length=512)
        sigma, noise = 3 * torch.randn(len(x0), 1, 1, 1, 1).exp(), torch.randn_like(x0)
        t = sigma / (1 + sigma)
        velocity = network((1 - t) * x0 + t * noise, 1000 * t.flatten(), text, return_dict=False)[0]
        backward(torch.nn.functional.mse_loss(velocity, noise - x0))
        clip(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_step()


RIVALS = {
    "hand-written loop": run_loop,
    "the loop under Accelerate": partial(run_loop, accelerates=True),
    "pimm": run_pimm,
    "pimm, text and latents cached": partial(run_pimm, cache=["text", "latents"]),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64, help="of a clip, in pixels")
    parser.add_argument("--width", type=int, default=256, help="of the transformer")
    parser.add_argument("--steps", type=int, default=50, help="in a round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--no-peers", action="store_true", help="only the hand-written loop, and pimm without caches")
    args = parser.parse_args(argv)
    names = ["hand-written loop", "pimm"] if args.no_peers else list(RIVALS)
    with quiet_folder() as folder:
        write_job(folder, args.width)
        rivals = {name: partial(RIVALS[name], folder, args) for name in names}
        seconds = race(rivals, args.rounds, args.steps).seconds
    report("Video diffusion from files: time a step, in buckets", seconds, "pimm at most 1.02x", digits=3)


if __name__ == "__main__":
    main()
