"""PointGroup: how clustering grows with the points, and a training step beside Pointcept's if it is given.

Pointcept's clustering is a CUDA kernel, so only its training step runs here. Both steps use pimm's backbone.
"""

import argparse
import sys
import time
import tracemalloc
from unittest import mock

import numpy as np
import torch

from benchmarks.harness import compare, report
from benchmarks.ptv3 import in_cpu_time, make_batch
from benchmarks.sonata import step
from pimm.models import build_model
from pimm.tasks.points.models.clustering import connected_components

MODEL = dict(
    backbone=dict(type="PT-v3m2", enc_depths=(1,) * 5, dec_depths=(1,) * 4, enc_channels=(32, 64, 64, 128, 128)),
    criteria=[dict(type="CrossEntropyLoss")],
)


def centres(size, deviation):
    """Predicted centres of objects of 2,000 points each, in units of the radius."""
    rng = np.random.default_rng(0)
    objects = size // 2000
    middles = rng.random((objects, 3)) * (40 * objects**0.5, 40 * objects**0.5, 10)
    return middles[rng.integers(objects, size=size)] + rng.normal(0, deviation, (size, 3))


def clustering(sizes):
    for name, deviation in (("piled up", 0.3), ("scattered", 4.0)):
        print(f"\nClustering, centres {name}  [target: about linear]")
        for size in sizes:
            points = centres(size, deviation)
            tracemalloc.start()
            start = time.process_time()
            connected_components(points, np.zeros(size, dtype=np.int64), 1.0)
            seconds = time.process_time() - start
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"  {size:>10,} points {1e6 * seconds / size:>8.2f} µs a point {peak / size:>8.0f} bytes a point")


def pointcept_s_model(config):
    """Pointcept must be on the path."""
    from pointcept.models.point_group import point_group_v1m2_custom_criteria as module

    from pimm.models.utils.structure import Point

    module.Point = Point
    with mock.patch.object(module, "build_model", build_model):
        return module.PointGroup(**config)


def labelled(batch):
    instance = (batch["coord"][:, 0] * 4).long().clamp(min=-1)
    centroid = batch["coord"].round()
    return batch | dict(segment=instance % 20, instance=instance, instance_centroid=centroid)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pointcept", metavar="DIR", help="a clone of Pointcept, with its dependencies installed")
    parser.add_argument("--points", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--voxels", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    connected_components(np.zeros((2, 3)), np.zeros(2), 1.0)  # Imports SciPy.
    clustering(args.points)
    if args.pointcept:
        sys.path.insert(0, args.pointcept)
        batch = labelled(make_batch(args.voxels))
        models = {"Pointcept": pointcept_s_model(MODEL), "pimm": build_model(dict(MODEL, type="PG-v1m2"))}
        rivals = {name: lambda model=model: step(model, batch) for name, model in models.items()}
        report("PointGroup, forward and backward", compare(in_cpu_time(rivals), args.rounds), "at most 1.0x Pointcept")


if __name__ == "__main__":
    main()
