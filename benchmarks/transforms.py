"""The usual indoor training pipeline on a room of 200,000 points, against the same steps in plain NumPy and SciPy.

The plain versions follow the transforms' definitions in the obvious way. The tests use them as references too.
"""

import argparse
import time

import numpy as np
import torch
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import convolve

from benchmarks.harness import compare, report
from pimm.datasets.transform import Compose
from pimm.utils.seeding import seed_host

PIPELINE = [
    dict(type="CenterShift", apply_z=True),
    dict(type="RandomDropout", dropout_ratio=0.2, dropout_application_ratio=0.2),
    dict(type="RandomRotate", angle=[-1, 1], axis="z", center=[0, 0, 0], p=0.5),
    dict(type="RandomRotate", angle=[-1 / 64, 1 / 64], axis="x", p=0.5),
    dict(type="RandomRotate", angle=[-1 / 64, 1 / 64], axis="y", p=0.5),
    dict(type="RandomScale", scale=[0.9, 1.1]),
    dict(type="RandomFlip", p=0.5),
    dict(type="RandomJitter", sigma=0.005, clip=0.02),
    dict(type="ElasticDistortion", distortion_params=[[0.2, 0.4], [0.8, 1.6]]),
    dict(type="ChromaticAutoContrast", p=0.2, blend_factor=None),
    dict(type="ChromaticTranslation", p=0.95, ratio=0.05),
    dict(type="ChromaticJitter", p=0.95, std=0.05),
    dict(type="GridSample", grid_size=0.02, hash_type="fnv", mode="train", return_grid_coord=True),
    dict(type="SphereCrop", point_max=100_000, mode="random"),
    dict(type="CenterShift", apply_z=False),
    dict(type="NormalizeColor"),
    dict(type="ToTensor"),
    dict(type="Collect", keys=("coord", "grid_coord", "segment"), feat_keys=("color", "normal")),
]


def room(points):
    """Points on the six faces of a box of 6 x 5 x 3 m, in random order."""
    rng = np.random.default_rng(0)
    unit, axis = rng.random((points, 3)), rng.integers(3, size=points)
    unit[np.arange(points), axis] = rng.integers(2, size=points)
    return dict(
        coord=(unit * (6, 5, 3)).astype(np.float32),
        color=rng.uniform(0, 255, (points, 3)).astype(np.float32),
        normal=np.eye(3, dtype=np.float32)[axis],
        segment=axis.astype(np.int32),
        instance=axis.astype(np.int32),
    )


def plain_grid_sample(sample, grid_size=0.02):
    voxels = np.floor(sample["coord"] / np.array(grid_size)).astype(np.int64)
    voxels -= voxels.min(axis=0)
    keys = np.ravel_multi_index(voxels.T, voxels.max(axis=0) + 1)
    order = np.argsort(keys)
    _, counts = np.unique(keys[order], return_counts=True)
    rows = order[np.cumsum(counts) - counts + np.random.randint(counts.max(), size=len(counts)) % counts]
    kept = {key: value[rows] for key, value in sample.items()}
    return kept | {"grid_coord": voxels[rows], "index_valid_keys": [*kept, "grid_coord"]}


def plain_field(coord, spacing, draw):
    """The unscaled field at `coord`. `draw(shape)` gives the Gaussian vectors, (3, X, Y, Z)."""
    low = coord.min(axis=0)
    nodes = ((coord.max(axis=0) - low) // spacing).astype(int) + 3
    noise = draw((3, *nodes))
    for shape in [(1, 3, 1, 1), (1, 1, 3, 1), (1, 1, 1, 3)] * 2:
        noise = convolve(noise, np.full(shape, 1 / 3), mode="constant")
    axes = [start + spacing * np.arange(-1, count - 1) for start, count in zip(low, nodes, strict=True)]
    return RegularGridInterpolator(axes, np.moveaxis(noise, 0, -1), bounds_error=False, fill_value=0)(coord)


def plain_elastic(sample):
    coord = sample["coord"]
    if np.random.random() < 0.95:
        for spacing, magnitude in [[0.2, 0.4], [0.8, 1.6]]:
            field = plain_field(coord, spacing, lambda shape: np.random.randn(*shape).astype(np.float32))
            coord = coord + (magnitude * field).astype(coord.dtype)
    return sample | {"coord": coord}


def runs(pipeline, cloud, repeats):
    transform = Compose(pipeline)

    def run():
        start = time.perf_counter()
        for seed in range(repeats):
            seed_host(seed)
            transform(cloud)
        return (time.perf_counter() - start) / repeats

    return run


def print_profile(cloud, repeats):
    transforms = Compose(PIPELINE).transforms
    seconds = np.zeros(len(transforms))
    for seed in range(repeats):
        seed_host(seed)
        sample = dict(cloud)
        for place, transform in enumerate(transforms):
            start = time.perf_counter()
            sample = transform(sample)
            seconds[place] += time.perf_counter() - start
    print("\nWhere the time goes, per cloud")
    for transform, total in zip(transforms, seconds, strict=True):
        print(f"  {type(transform).__name__:<36}{1000 * total / repeats:>8.2f} ms {total / seconds.sum():>6.0%}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    cloud = room(args.points)
    plain = {"GridSample": plain_grid_sample, "ElasticDistortion": plain_elastic}
    cases = {name: [entry for entry in PIPELINE if entry["type"] == name] for name in plain}
    for title, pipeline in (cases | {"Training pipeline, those two replaced": PIPELINE}).items():
        rivals = {"plain NumPy and SciPy": [plain.get(entry["type"], entry) for entry in pipeline], "pimm": pipeline}
        seconds = compare({name: runs(steps, cloud, args.repeats) for name, steps in rivals.items()}, args.rounds)
        report(f"{title}: speed on {args.points:,} points", seconds, speed=True)
    print_profile(cloud, 3 * args.repeats)


if __name__ == "__main__":
    main()
