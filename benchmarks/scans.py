"""`pimm predict` on one LAZ file of each size: processor time and peak memory for each point.

The run is the segmentation starter's with a very small backbone. A tile costs any model the same in any scan, so a
larger one would only hide what reading, tiling, blending and writing cost. What a scan of 20,000 points takes is
subtracted: the interpreter, the libraries and the model.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import laspy
import numpy as np

BASELINE_POINTS = 20_000
POINTS_PER_SQUARE_METRE = 8
GROUND, TREE, BUILDING, POLE = 2, 5, 6, 15


def write_town(path, points, seed=0, instances=False):
    """An aerial scan of plots of 20 m, each with a house, a tree and a pole of random sizes. Poles are under 1%."""
    rng = np.random.default_rng(seed)
    side = (points / POINTS_PER_SQUARE_METRE) ** 0.5
    x, y = rng.uniform(0, side, (2, points))
    plots = int(side // 20) + 1
    plot = (x // 20).astype(int) * plots + (y // 20).astype(int)

    def per_plot(low, high):
        return rng.uniform(low, high, plots**2)[plot]

    def is_near(place_x, place_y, radius):
        return np.hypot(x % 20 - place_x, y % 20 - place_y) < radius

    is_building = (abs(x % 20 - 6) < per_plot(3, 5)) & (abs(y % 20 - 6) < per_plot(3, 5))
    is_pole = is_near(per_plot(4, 18), per_plot(13, 18), 0.8)
    is_tree = is_near(15, per_plot(8, 16), per_plot(2, 4)) & (rng.random(points) < 0.8)
    kinds = [is_building, is_pole, is_tree]
    heights = [per_plot(3, 9) - 0.4 * abs(x % 20 - 6), rng.uniform(0.5, 8, points), rng.uniform(2, 12, points)]

    scan = laspy.create(point_format=7, file_version="1.4")
    scan.header.scales = [0.01] * 3
    scan.header.offsets = [500_000, 5_400_000, 0]
    scan.x = x + 500_000
    scan.y = y + 5_400_000
    scan.z = 200 + 2 * np.sin(x / 40) + np.select(kinds, heights) + rng.normal(0, 0.03, points)
    scan.classification = np.select(kinds, [BUILDING, POLE, TREE], GROUND)
    for name in ("intensity", "red", "green", "blue"):  # They say nothing of the class.
        scan[name] = rng.integers(5_000, 40_000, points)
    if instances:
        scan.add_extra_dim(laspy.ExtraBytesParams("instance", np.int32))
        scan.instance = np.select(kinds, [3 * plot + 1, 3 * plot + 2, 3 * plot + 3])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    scan.write(path)


def run_pimm(folder, *words):
    """The command's processor seconds and peak bytes."""
    environment = os.environ | dict(OMP_NUM_THREADS="1", PIMM_CACHE=f"{folder}/cache")
    command = [sys.executable, "-m", "pimm", *words]
    job = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"pimm {' '.join(words)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def predict(folder, points):
    # In a process of its own, because a child's peak memory starts from its parent's.
    writer = multiprocessing.Process(target=write_town, args=(f"{folder}/{points}.laz", points))
    writer.start()
    writer.join()
    return run_pimm(folder, "predict", "run", f"{points}.laz", "--output", "out", "--field", "classification")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 4], help="the points in each file")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        write_town(f"{folder}/scans/town.laz", 2 * BASELINE_POINTS)
        run_pimm(folder, "init", "project", "--task", "segmentation")
        with open(f"{folder}/project/config.py", "a") as config:
            config.write("model['backbone'] = dict(type='VoxelPoolNet', in_channels=7, grid_sizes=())\n")
        options = ["save_path=run", "data_root=scans", "max_iter=2", "device=cpu"]
        run_pimm(folder, "train", "--config-file", "project/config.py", "--options", *options)

        base_seconds, base_bytes = predict(folder, BASELINE_POINTS)
        print("\npimm predict, for each point  [target: at most 200 bytes, and the same time at any size]")
        for millions in args.millions:
            points = int(millions * 1e6)
            seconds, peak = predict(folder, points)
            microseconds = (seconds - base_seconds) / (points - BASELINE_POINTS) * 1e6
            size = (peak - base_bytes) / (points - BASELINE_POINTS)
            print(f"  {points:>12,} points {microseconds:>8.2f} µs {size:>6.0f} bytes", flush=True)


if __name__ == "__main__":
    main()
