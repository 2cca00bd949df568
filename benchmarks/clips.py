"""Clips with a random start: against plain PyAV, from a file ten times as long, and in a run with replay."""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.footage import plain_clip, write_video
from benchmarks.harness import compare, quiet_folder, report
from pimm import HookBase
from pimm.config import load_config
from pimm.engines.train import build_trainer
from pimm.tasks.diffusion.data.files import VideoFiles

FRAMES, SIDE = 16, 128
RECIPE = Path(__file__).parents[1] / "configs/video/replay.py"


def read_clips(read, count):
    """Each rival gets the same starts."""
    for seed in range(count):
        random.seed(seed)
        clip = read()
    return np.asarray(clip)


def ours(file):
    dataset = VideoFiles(file, SIDE, SIDE, FRAMES, caption="")
    return lambda: dataset[0]["video"]


def plain(file):
    return lambda: plain_clip(file, FRAMES, SIDE, SIDE, random.random())


class Clock(HookBase):
    def __init__(self):
        self.times = []

    def after_step(self):
        self.times.append(time.perf_counter())


def seconds_a_step(videos, steps, replay):
    """From the end of the first step, before which replay fills its cache."""
    with quiet_folder() as folder:
        options = dict(videos=str(videos), replay=replay, max_iter=steps + 1, save_path=f"{folder}/run")
        trainer = build_trainer(load_config(RECIPE, options))
        trainer.register_hooks([clock := Clock()])
        trainer.train()
    return (clock.times[-1] - clock.times[0]) / steps


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=Path, help="a folder of landscape MP4 files, in place of a generated one")
    parser.add_argument("--height", type=int, default=360, help="of the generated videos")
    parser.add_argument("--frames", type=int, default=265, help="of the shorter generated video")
    parser.add_argument("--clips", type=int, default=30)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short.mp4"), Path(folder, "long.mp4")
        for file, frames in ((short, args.frames), (long, 10 * args.frames)):
            write_video(file, frames, args.height, args.height * 16 // 9)
        rivals = {f"{args.frames} frames": ours(short), f"{10 * args.frames} frames": ours(long)}
        seconds = compare({name: partial(read_clips, read, args.clips) for name, read in rivals.items()}, args.rounds)
        report(f"Clips: {args.clips} of {FRAMES} frames, by the length of the file", seconds, "about 1x")
        for file in sorted(args.videos.glob("*.mp4")) if args.videos else [long]:
            rivals = {"plain PyAV": plain(file), "VideoFiles": ours(file)}
            rivals = {name: partial(read_clips, read, args.clips) for name, read in rivals.items()}
            report(f"Clips a second from {file.name}", compare(rivals, args.rounds), "at least 0.9x", speed=True)
        run = partial(seconds_a_step, args.videos or folder, args.steps)
        seconds = compare({"no replay": partial(run, False), "replay": partial(run, True)}, args.rounds, warmup=0)
        report("Clips: steps a second of configs/video/replay.py", seconds, speed=True)


if __name__ == "__main__":
    main()
