"""The ScanNet-sized PT-v3m1 on a room of about 20,000 voxels: time and peak memory, beside Pointcept's if it is given.

Pointcept runs on spconv's CPU wheel, which gives wrong numbers on more than one thread and cannot add a bias in eval
mode. So both models get one thread, and stay in training mode.
"""

import argparse
import itertools
import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks.harness import compare, report
from benchmarks.transforms import room
from pimm.datasets.transform import GridSample
from pimm.models import build_model

MODEL = dict(
    type="PT-v3m1",
    order=("z", "z-trans", "hilbert", "hilbert-trans"),
    enc_patch_size=(128,) * 5,
    dec_patch_size=(128,) * 4,
    enable_flash=False,
)


def make_batch(voxels):
    """The finest grid, in steps of 2%, at which the room has at most `voxels` voxels."""
    np.random.seed(0)
    sample = room(10 * voxels)
    thinned = (GridSample(0.01 * 1.02**step, return_grid_coord=True)(sample) for step in itertools.count())
    cloud = next(cloud for cloud in thinned if len(cloud["coord"]) <= voxels)
    batch = {key: torch.from_numpy(cloud[key]) for key in ("coord", "grid_coord")}
    feat = torch.from_numpy(np.hstack([cloud["color"] / 255, cloud["normal"]])).float()
    return batch | dict(feat=feat, offset=torch.tensor([len(feat)]))


def forward(model, batch):
    with torch.no_grad():
        model(dict(batch))


def forward_and_backward(model, batch):
    model(dict(batch)).feat.square().mean().backward()
    model.zero_grad()


def in_cpu_time(rivals):
    """On one thread the process's CPU time is the fair measure, and other jobs disturb it less."""

    def timed(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    return {name: partial(timed, work) for name, work in rivals.items()}


def peak_megabytes(work):
    """The most that torch's allocator holds at once, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pointcept", metavar="DIR", help="a clone of Pointcept, with its dependencies installed")
    parser.add_argument("--voxels", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    batch, models = make_batch(args.voxels), {}
    if args.pointcept:
        sys.path.insert(0, args.pointcept)
        from pointcept.models import build_model as build_theirs

        models["Pointcept"] = build_theirs(MODEL)
        # spconv's backward asks for the CUDA stream even on the CPU, where it does not use it.
        mock.patch("spconv.pytorch.ops.get_current_stream", lambda: 0).start()
    models["pimm"] = build_model(MODEL)
    models["pimm"].load_state_dict(next(iter(models.values())).state_dict())
    for work in (forward, forward_and_backward):
        rivals = {name: lambda model=model, work=work: work(model, batch) for name, model in models.items()}
        title = f"PT-v3m1, {len(batch['feat']):,} voxels, {work.__name__.replace('_', ' ')}"
        report(
            title, compare(in_cpu_time(rivals), args.rounds), "at most 0.65x Pointcept with backward, in no more memory"
        )
        print("  Peak memory: " + ", ".join(f"{name} {peak_megabytes(run):,.0f} MB" for name, run in rivals.items()))


if __name__ == "__main__":
    main()
