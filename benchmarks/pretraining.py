"""Whether pre-training helps where labels are few: the segmentation starter from scratch, and from a pre-trained run.

It pre-trains on all the training scans without their labels, and then trains on the labels of a few small areas. Both
arms are scored on the same held-out areas. A probe trains the last layer alone, on the frozen encoder.
"""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.harness import quiet_folder
from pimm.cli import main as pimm
from pimm.config import load_config
from pimm.datasets.synthetic import write_room_scans
from pimm.engines.train import build_trainer


def run(config, options, edit=lambda cfg: None):
    cfg = load_config(config, options)
    edit(cfg)
    build_trainer(cfg).train()
    return json.loads(Path(options["save_path"], "metrics.jsonl").read_text().splitlines()[-1])


def scores(folder, args, seed):
    """mIoU by (kind of training, start)."""
    shared = dict(data_root=args.scans or write_room_scans(), seed=seed, tile_points=args.tile_points, holdout=0.1)
    segmentation = folder / "segmentation/config.py"
    training = load_config(segmentation, shared).data.train

    def keep_held_out_areas_unseen(cfg):
        cfg.data.train["outside"] = training.get("outside")
        cfg.update(evaluate=False, hooks=[hook for hook in cfg.hooks if hook["type"] != "DrawFeatures"])

    pretrained = str(folder / f"pretrained{seed}")
    options = shared | dict(save_path=pretrained, max_iter=args.pretraining_steps)
    run(folder / "pretraining/config.py", options, keep_held_out_areas_unseen)

    def with_few_labels(cfg, is_probe):
        cfg.data.train = dict(type=FewTiles, dataset=cfg.data.train, count=args.labelled_tiles, seed=seed)
        cfg.hooks = [hook for hook in cfg.hooks if hook["type"] != "DrawClouds"]
        cfg.hooks = [dict(hook, every_n_steps=args.steps) if "every_n_steps" in hook else hook for hook in cfg.hooks]
        if is_probe:
            cfg.model.backbone.enc_mode = True
            cfg.model.update(freeze_backbone=True, backbone_out_channels=sum(cfg.model.backbone.enc_channels))

    results = {}
    for kind in ("probe", "fine-tune"):
        for start, weight in (("scratch", None), ("pre-trained", pretrained)):
            options = shared | dict(save_path=str(folder / f"{kind}-{start}{seed}"), max_iter=args.steps, weight=weight)
            row = run(segmentation, options, lambda cfg, kind=kind: with_few_labels(cfg, kind == "probe"))
            results[kind, start] = row["val/mIoU"]
    return results


class FewTiles:
    """`count` of a dataset's tiles, evenly spread."""

    def __init__(self, dataset, count, seed):
        from pimm.datasets import build_dataset

        self.tiles = build_dataset(dataset)
        self.indices = [(seed + number * len(self.tiles) // count) % len(self.tiles) for number in range(count)]

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.tiles[self.indices[index]]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", metavar="DIR", help="labelled scans (default: generated rooms)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tile-points", type=int, default=4000)
    parser.add_argument("--labelled-tiles", type=int, default=4)
    parser.add_argument("--pretraining-steps", type=int, default=200)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)
    results = []
    for seed in range(args.seeds):
        with quiet_folder() as folder:
            for task in ("pretraining", "segmentation"):
                pimm(["init", f"{folder}/{task}", "--task", task])
            results.append(scores(Path(folder), args, seed))
        print(
            f"Seed {seed}: " + ", ".join(f"{' '.join(arm)} {score:.3f}" for arm, score in results[-1].items()),
            flush=True,
        )
    print(f"\nHeld-out mIoU with {args.labelled_tiles} labelled tiles: mean (range) of {args.seeds} seeds")
    for arm in results[0]:
        values = [result[arm] for result in results]
        print(f"  {' '.join(arm):<24} {statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
