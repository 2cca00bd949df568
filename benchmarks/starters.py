"""One starter as it stands on a GPU: the time of a step, and the peak memory of the whole run.

The run is short, and includes its validation, its pictures and a checkpoint. The files are generated. The diffusion
pipelines have their real sizes and random weights, and need up to 35 GB in the temporary folder.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.diffusion_memory import CASES as PIPELINES
from benchmarks.harness import note_result
from pimm import HookBase, cli
from pimm.config import load_config
from pimm.engines.train import build_trainer
from pimm.utils.memory import release_memory

POINTS = ("segmentation", "instances", "pretraining")
LANGUAGE = ("chat", "preference", "vision-language")
FEWEST_RECORDS = 1000


def write_scans(folder, starter):
    from benchmarks.scans import write_town

    for seed in range(4):
        write_town(folder / f"scans/{seed}.las", 1_000_000, seed, instances=starter == "instances")
    return [f"data_root={folder}/scans"]


def repeat_records(folder):
    file = folder / "job/train.jsonl"
    lines = file.read_text().splitlines()
    (folder / "job/val.jsonl").write_text("\n".join(lines[:8]))
    file.write_text("\n".join(lines[8:] * math.ceil(FEWEST_RECORDS / len(lines[8:]))))
    return []


def write_pipeline(folder, name):
    import diffusers
    import transformers

    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        kind, parts, _ = PIPELINES[name][2](diffusers, transformers)
    torch.set_default_dtype(torch.float32)
    parts["scheduler"] = parts["scheduler"]()
    for encoder in [part for part in parts if part.startswith("text_encoder")]:
        length = getattr(parts[encoder].config, "max_position_embeddings", 512)
        parts[encoder.replace("text_encoder", "tokenizer")] = transformers.ByT5Tokenizer(model_max_length=length)
    kind(**parts).save_pretrained(folder / "pipeline")
    return [f"pretrained={folder}/pipeline"]


def write_footage(folder, starter):
    from benchmarks.footage import write_video

    (folder / "files").mkdir()
    for seed in range(8):
        if starter == "video":
            write_video(folder / f"files/{seed}.mp4", 50, 480, 832, seed)
        else:
            coarse = np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)
            Image.fromarray(coarse).resize((1024, 1024), Image.Resampling.BICUBIC).save(folder / f"files/{seed}.jpg")
            (folder / f"files/{seed}.txt").write_text(f"pattern number {seed}")
    return [f"{starter}s={folder}/files", "hooks.EveryNDrawSample.num_sampling_step=2"]


def prepare(folder, name):
    """Write the project and its files. Returns the options that point to them."""
    starter = PIPELINES[name][1] if name in PIPELINES else name
    cli.main(["init", f"{folder}/job", "--task", starter])
    if name in POINTS:
        return write_scans(folder, starter)
    if name in LANGUAGE:
        return repeat_records(folder)
    return write_pipeline(folder, name) + write_footage(folder, starter)


class Clock(HookBase):
    """Notes when each step ends on the device, without making the host wait."""

    def before_train(self):
        self.ends = []
        self.data_seconds = []

    def after_step(self):
        self.ends.append(torch.cuda.Event(enable_timing=True))
        self.ends[-1].record()
        self.data_seconds.append(self.trainer.data_time)

    def step_seconds(self):
        """The mean over the second half, when the workers have no more batches in store."""
        torch.cuda.synchronize()
        ends = self.ends[len(self.ends) // 2 :]
        return ends[0].elapsed_time(ends[-1]) / 1000 / (len(ends) - 1)

    def waiting_seconds(self):
        return statistics.mean(self.data_seconds[len(self.ends) // 2 + 1 :])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*POINTS, *LANGUAGE, *PIPELINES])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--options", nargs="+", default=[], help="changes to the starter, such as quantize=4bit")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        options = [*prepare(Path(folder), args.name), f"save_path={folder}/run", f"max_iter={args.steps}"]
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        started = time.monotonic()
        cfg = load_config(f"{folder}/job/config.py", [*options, *args.options])
        cfg.hooks.insert(0, dict(type=Clock))
        trainer = build_trainer(cfg)
        trainer.train()
    clock = next(hook for hook in trainer.hooks if isinstance(hook, Clock))
    note_result(
        " ".join(["Starter", args.name, *args.options]),
        f"{1000 * clock.step_seconds():.0f} ms a step, of which {1000 * clock.waiting_seconds():.0f} ms for data; "
        f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB; {time.monotonic() - started:.0f} s in all",
    )


if __name__ == "__main__":
    main()
