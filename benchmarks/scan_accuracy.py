"""What the segmentation starter gains by its class weights, and `pimm predict` by overlapping tiles.

It trains on a generated town, with and without the weights, and classifies another. With --run and --scans it only
measures the tiles' borders, for that run on those labelled LAS files.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import pimm
from benchmarks.scans import run_pimm, write_town
from pimm.tasks.points.data.formats import open_cloud
from pimm.tasks.points.data.tiles import bounding_box, cut_tiles
from pimm.tasks.points.overlap import OVERLAP

#: A point is near a border if it lies within this share of its tile's mean side.
BORDER = 0.02


def is_near_border(coord, tiles):
    """Borders between tiles count, and the scan's rim does not."""
    is_near = np.zeros(len(coord), dtype=bool)
    rim = np.array(bounding_box(coord, np.concatenate(tiles)))
    for rows in tiles:
        box = np.array(bounding_box(coord, rows))
        width = BORDER * (box[2:] - box[:2]).mean()
        distances = np.abs(np.tile(coord[rows, :2], 2) - box)
        is_near[rows] = (distances[:, np.abs(box - rim) > width] < width).any(axis=1)
    return is_near


def report_borders(run, paths):
    predictor = pimm.load_predictor(run)
    settings = predictor.cfg.data.test
    print("\nAccuracy near the borders of tiles, and elsewhere")
    for overlap in (0, OVERLAP):
        predictor.overlap = overlap
        near_border = []
        elsewhere = []
        for path in map(Path, paths):
            file = open_cloud(path)
            scan = predictor.read(file, {}, None)
            labels = file.read("classification")
            is_right = predictor.classify(scan, path.name).prediction() == labels
            is_labelled = np.isin(labels, list(predictor.codes.values()))
            coord = scan.cloud["coord"]
            is_near = is_near_border(coord, cut_tiles(coord, settings.tile_points, settings.tile_size, scan.rows))
            near_border.append(is_right[is_labelled & is_near])
            elsewhere.append(is_right[is_labelled & ~is_near])
        groups = [np.concatenate(group) for group in (near_border, elsewhere)]
        print(f"  overlap {overlap:<5}", *(f"{group.mean():>8.2%} of {len(group):,}" for group in groups), flush=True)


def report_weights(folder, steps, seeds):
    run_pimm(folder, "init", "project", "--task", "segmentation")
    print("\nIoU on another town")
    for seed in range(seeds):
        for name, choice in (("weighted", []), ("unweighted", ["class_weights=None"])):
            run = f"{name}{seed}"
            options = [f"save_path={run}", "data_root=scans", f"max_iter={steps}", f"seed={seed}", "tile_points=4000"]
            run_pimm(folder, "train", "--config-file", "project/config.py", "--options", *options, *choice)
            run_pimm(folder, "test", "--config-file", f"{run}/config.py")
            result = Path(folder, run, "result")
            rows = np.genfromtxt(result / "per_class.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
            classes = [f"{row['name']} ({row['labels'] / rows['labels'].sum():.1%}) {row['iou']:.3f}" for row in rows]
            mean = json.loads((result / "metrics.json").read_text())["mIoU"]
            print(f"  {name:<11}seed {seed}: mean {mean:.3f}, {', '.join(classes)}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="a trained run")
    parser.add_argument("--scans", nargs="+", metavar="FILE")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args(argv)
    if args.run:
        report_borders(args.run, args.scans)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_town(f"{folder}/scans/train/town.laz", 200_000)
        write_town(f"{folder}/scans/test/town.laz", 100_000, seed=1)
        report_weights(folder, args.steps, args.seeds)
        report_borders(f"{folder}/weighted0", [f"{folder}/scans/test/town.laz"])


if __name__ == "__main__":
    main()
