"""Time to a test accuracy on Fashion-MNIST behind a slow source, with and without replay.

The source sleeps four times as long for a batch as a step takes. The clock stops during evaluation.
"""

import argparse
import gzip
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.growth import train
from benchmarks.harness import quiet_folder, report
from pimm import HookBase

BATCH = 128


@cache
def read(folder, split):
    def values(name, header):
        return torch.tensor(np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8, offset=header))

    images = values(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    return images, values(f"{split}-labels-idx1-ubyte.gz", 8).long()


class SlowImages(torch.utils.data.Dataset):
    def __init__(self, folder, delay):
        (self.images, self.labels), self.delay = read(folder, "train"), delay

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"images": self.images[index], "label": self.labels[index]}

    def collate_fn(self, samples):
        time.sleep(self.delay * len(samples))
        return torch.utils.data.default_collate(samples)


class SmallCNN(nn.Sequential):
    def __init__(self):
        convolutions = (nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
        super().__init__(*convolutions, nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, batch):
        logits = super().forward(batch["images"] / 127.5 - 1)
        return {"loss": nn.functional.cross_entropy(logits, batch["label"]), "logits": logits}


class Curve(HookBase):
    """Notes (seconds of training, test accuracy) every 50 steps, and stops at `target`."""

    def __init__(self, folder, target):
        self.test, self.target, self.points, self.seconds = read(folder, "t10k"), target, [], 0.0

    def before_train(self):
        self.since = time.perf_counter()

    def after_step(self):
        if self.trainer.global_step % 50 == 0:
            self.seconds += time.perf_counter() - self.since
            with self.trainer.evaluating() as model:
                pairs = zip(*(part.split(500) for part in self.test), strict=True)
                right = sum((model({"images": x, "label": y})["logits"].argmax(1) == y).sum() for x, y in pairs)
            self.points.append((self.seconds, int(right) / len(self.test[1])))
            if self.points[-1][1] >= self.target:
                self.trainer.request_stop("the target is reached")
            self.since = time.perf_counter()


def curve(args, seed, delay, replay, max_iter=10_000):
    data = dict(train=dict(type=SlowImages, folder=args.data, delay=delay / BATCH), replay=replay)
    shared = dict(model=dict(type=SmallCNN), optimizer=dict(type="Adam", lr=2e-3), batch_size=BATCH, num_worker=1)
    hooks = [dict(type=Curve, folder=args.data, target=args.target)]
    with quiet_folder() as folder:
        return train(folder, **shared, data=data, seed=seed, max_iter=max_iter, hooks=hooks).hooks[0].points


def first_at(level, points):
    """(step, seconds) of the first evaluation at or above `level`."""
    return next(
        (50 * count, seconds) for count, (seconds, accuracy) in enumerate(points, 1) if accuracy >= level - 1e-9
    )


def draw(curves, target, path):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, runs), colour in zip(curves.items(), ("#8a8f98", "#1f6feb"), strict=True):
        for number, points in enumerate(runs):
            axes.plot(*zip(*points, strict=True), color=colour, linewidth=1.2, label=None if number else name)
    axes.axhline(target, color="black", linewidth=0.6, linestyle="--")
    axes.set(xlabel="seconds of training", ylabel="test accuracy", ylim=(0.76, target + 0.015), xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="Debian's dataset-fashion-mnist")
    parser.add_argument("--target", type=float, default=0.89)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args(argv)
    if not Path(args.data).is_dir():
        parser.error(f"{args.data} does not exist. Install Debian's dataset-fashion-mnist, or pass --data.")
    torch.set_num_threads(1)
    warm = curve(args, 0, 0, None, max_iter=250)
    step = (warm[-1][0] - warm[0][0]) / 200
    print(f"\nA step takes {step * 1e3:.1f} ms, and the source sleeps {4 * step * 1e3:.1f} ms for a batch of {BATCH}.")
    replay = dict(cache_size=256, concat_size=4, augment=dict(type="duplicate_batches", n=4))
    curves = {"no replay": [], "replay, factor 4": []}
    for seed in range(args.seeds):
        for runs, replay_settings in zip(curves.values(), (None, replay), strict=True):
            runs.append(curve(args, seed, 4 * step, replay_settings))
    for level in (args.target - 0.04, args.target - 0.02, args.target):
        firsts = {name: [first_at(level, points) for points in runs] for name, runs in curves.items()}
        seconds = {name: [first[1] for first in runs] for name, runs in firsts.items()}
        steps = {name: [first[0] for first in runs] for name, runs in firsts.items()}
        report(f"How much sooner the test accuracy reaches {level:.0%}", seconds, "3x", speed=True)
        print(f"  Steps: {steps}")
    if args.plot:
        draw(curves, args.target, args.plot)


if __name__ == "__main__":
    main()
