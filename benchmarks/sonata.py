"""A step of Sonata, beside Pointcept's if it is given. Both use pimm's backbone, so only the method differs.

Pointcept's nearest-neighbour search is a CUDA kernel. Here SciPy's k-d tree stands in for it.
"""

import argparse
import sys
from unittest import mock

import numpy as np
import torch
from scipy.spatial import KDTree

from benchmarks.harness import compare, report
from benchmarks.ptv3 import in_cpu_time, peak_megabytes
from benchmarks.transforms import room
from pimm.datasets import collate_fn
from pimm.datasets.transform import Compose
from pimm.models import build_model

GRID = 0.04
MODEL = dict(
    type="Sonata-v1m1",
    backbone=dict(
        type="PT-v3m2",
        in_channels=6,
        enc_depths=(1, 1, 1, 1, 1),
        enc_channels=(16, 32, 64, 128, 256),
        enc_num_head=(1, 2, 4, 8, 16),
        drop_path=0.0,
        enc_mode=True,
        mask_token=True,
        traceable=True,
    ),
    head_in_channels=64 + 128 + 256,
    head_hidden_channels=1024,
    head_embed_channels=256,
    head_num_prototypes=4096,
    mask_size_start=5 * GRID,
    match_max_r=16 * GRID,
)


def make_batch(points, samples=2):
    keys = [f"{view}_{key}" for view in ("global", "local") for key in ("coord", "origin_coord", "offset")]
    features = {f"{view}_feat_keys": (f"{view}_coord", f"{view}_normal") for view in ("global", "local")}
    turning = [dict(type="RandomRotate", p=1)]
    transform = [
        dict(type="GridSample", grid_size=GRID),
        dict(type="Copy", keys_dict=dict(coord="origin_coord")),
        dict(type="MultiViewGenerator", global_transform=turning, local_transform=turning, max_size=points),
        dict(type="ToTensor"),
        dict(type="Update", keys_dict=dict(grid_size=GRID)),
        dict(type="Collect", keys=["grid_size", *keys], offset_keys_dict={}, **features),
    ]
    np.random.seed(0)
    return collate_fn([Compose(transform)(room(20 * points)) for _ in range(samples)])


def nearest(count, points, offset, queries, query_offset):
    """`pointops.knn_query`."""
    starts = [0, *offset.tolist()]
    rows, distances = [], []
    for start, cloud, part in zip(
        starts, points.tensor_split(starts[1:-1]), queries.tensor_split(query_offset[:-1].tolist()), strict=False
    ):
        distance, row = KDTree(cloud).query(part, k=[count])
        rows.append(torch.from_numpy(row + start))
        distances.append(torch.from_numpy(distance).float())
    return torch.cat(rows), torch.cat(distances)


def pointcept_s_model(config):
    """Pointcept must be on the path."""
    from pointcept.models.sonata import sonata_v1m1_base, sonata_v1m2_uni_teacher_head

    module = sonata_v1m1_base if config["type"] == "Sonata-v1m1" else sonata_v1m2_uni_teacher_head
    module.pointops = mock.Mock(knn_query=nearest)
    with mock.patch.object(module, "build_model", build_model):
        arguments = {key: value for key, value in config.items() if key != "type"}
        return module.Sonata(**arguments | dict(backbone=dict(config["backbone"])))


def step(model, batch):
    model(dict(batch))["loss"].backward()
    model.zero_grad()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pointcept", metavar="DIR", help="a clone of Pointcept, with its dependencies installed")
    parser.add_argument("--points", type=int, default=8000, help="the most in a view")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    batch = make_batch(args.points)
    ours = build_model(MODEL)
    rivals = {}
    if args.pointcept:
        sys.path.insert(0, args.pointcept)
        theirs = pointcept_s_model(MODEL)
        rivals["Pointcept"] = lambda: step(theirs, batch)

    def our_step():
        ours.prepare([batch], lambda shares: shares)
        step(ours, batch)

    rivals["pimm"] = our_step
    report("Sonata, forward and backward", compare(in_cpu_time(rivals), args.rounds), "at most 1.0x Pointcept")
    print("  Peak memory: " + ", ".join(f"{name} {peak_megabytes(run):,.0f} MB" for name, run in rivals.items()))


if __name__ == "__main__":
    main()
