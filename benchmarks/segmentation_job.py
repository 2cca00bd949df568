"""PTv3 segmentation with its augmentation: pimm beside a hand-written loop, and beside Pointcept's trainer.

The ScanNet-sized model trains on crops of generated rooms, through the usual indoor pipeline in one worker. pimm logs
every step and saves a checkpoint in every round. The loop does neither, and has pimm's model, dataset and batches.
Pointcept has its own trainer, hooks, model and transforms, and saves nothing.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.harness import quiet_folder, report
from benchmarks.ptv3 import MODEL
from benchmarks.slices import logging_hooks, race
from benchmarks.transforms import PIPELINE, room

ROOMS, PASSES = 8, 1000
OPTIMIZER = dict(lr=0.002, weight_decay=0.05, fused=True)


def write_rooms(folder, points):
    for number in range(ROOMS):
        Path(folder, "train", str(number)).mkdir(parents=True)
        for key, values in room(points + number).items():
            np.save(Path(folder, "train", str(number), key), values)


def job(rooms, crop):
    """The config, in the words that pimm and Pointcept share."""
    transform = [step | dict(point_max=crop) if step["type"] == "SphereCrop" else step for step in PIPELINE]
    losses = [
        dict(type="CrossEntropyLoss", ignore_index=-1),
        dict(type="LovaszLoss", mode="multiclass", ignore_index=-1),
    ]
    return dict(
        seed=0,
        epoch=1,
        batch_size=1,
        num_worker=1,
        model=dict(
            type="DefaultSegmentorV2", num_classes=20, backbone_out_channels=64, backbone=MODEL, criteria=losses
        ),
        optimizer=dict(type="AdamW", **OPTIMIZER),
        scheduler=dict(type="OneCycleLR", max_lr=0.002),
        data=dict(train=dict(type="DefaultDataset", data_root=rooms, transform=transform, loop=PASSES)),
    )


def run_pimm(settings, save_every, folder, end_step):
    from pimm.config import make_config
    from pimm.engines.train import build_trainer

    hooks = logging_hooks(lambda _: end_step(), save_every)
    build_trainer(make_config(settings | dict(save_path=f"{folder}/run", device="cpu", hooks=hooks))).train()


class SameDraws(torch.utils.data.Dataset):
    """Gives the loop the samples that pimm draws, so that both do the same work in each step."""

    def __init__(self, dataset):
        from pimm.datasets.loading.order import ShuffledOrder

        self.dataset, self.order = dataset, ShuffledOrder(len(dataset), 0).slots(0, 0, len(dataset))

    def __len__(self):
        return len(self.order)

    def __getitem__(self, place):
        from pimm.utils.seeding import derive_seed, seed_at, seed_host

        seed_host(seed_at(derive_seed(0, "sample", 0), self.order[place]))
        return self.dataset[self.order[place]]


def run_loop(settings, folder, end_step):
    from pimm import DATASETS, MODELS
    from pimm.datasets.collate import collate_fn

    model, dataset = MODELS.build(settings["model"]), SameDraws(DATASETS.build(settings["data"]["train"]))
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIMIZER)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, total_steps=len(dataset))
    for batch in torch.utils.data.DataLoader(dataset, num_workers=1, collate_fn=collate_fn):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
        scheduler.step()
        end_step()


def run_pointcept(settings, clone, folder, end_step):
    sys.path.insert(0, clone)
    from pointcept.engines.defaults import default_setup
    from pointcept.engines.hooks import HookBase
    from pointcept.engines.train import Trainer
    from pointcept.utils.config import Config

    class Clock(HookBase):
        def after_step(self):
            end_step()

    # Its trainer moves everything to CUDA, and spconv's backward asks for a stream that it does not use on the CPU.
    for owner in (torch.Tensor, torch.nn.Module):
        mock.patch.object(owner, "cuda", lambda self, **_: self).start()
    mock.patch("spconv.pytorch.ops.get_current_stream", lambda: 0).start()
    defaults = dict(Config.fromfile(f"{clone}/configs/_base_/default_runtime.py"))
    hooks = [dict(type="IterationTimer"), dict(type="InformationWriter")]
    changes = dict(save_path=folder, eval_epoch=1, evaluate=False, enable_wandb=False, hooks=hooks)
    cfg = Config(defaults | settings | changes)
    trainer = Trainer(default_setup(cfg))
    trainer.hooks.append(Clock())
    trainer.train()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pointcept", metavar="DIR", help="a clone of Pointcept, with its dependencies installed")
    parser.add_argument("--points", type=int, default=200_000, help="in a room")
    parser.add_argument("--crop", type=int, default=10_000, help="voxels in a step")
    parser.add_argument("--steps", type=int, default=10, help="in a round")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args(argv)
    with quiet_folder() as rooms:
        write_rooms(rooms, args.points)
        settings = job(rooms, args.crop)
        rivals = {"hand-written loop": partial(run_loop, settings), "pimm": partial(run_pimm, settings, args.steps)}
        if args.pointcept:
            rivals["Pointcept"] = partial(run_pointcept, settings, args.pointcept)
        seconds = race(rivals, args.rounds, args.steps).seconds
    report("PTv3 segmentation: time a step", seconds, "pimm at most 1.02x", digits=3)


if __name__ == "__main__":
    main()
