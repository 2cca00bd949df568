"""A whole job, from building it to closing its logs, against a hand-written loop over torch's DataLoader.

The hand-written loop logs and saves nothing. On the digits both validate after each epoch.
"""

import argparse
from functools import partial

import torch
from torch.utils.data import DataLoader

from benchmarks.harness import compare, quiet_folder, report
from benchmarks.workload import BATCH, MLP, RATE, Tensors, settings
from pimm.config import load_config, make_config
from pimm.datasets import collate_fn
from pimm.engines.train import Trainer
from pimm.tasks.points.data.digits import DigitsPointCloud
from pimm.tasks.points.models.pointnet import DigitsPointNet


def tensors_by_hand(workers, epochs):
    model = MLP()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    loader = DataLoader(Tensors(), BATCH, True, num_workers=workers, drop_last=True, persistent_workers=workers > 0)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(batch)["loss"].backward()
            optimizer.step()


def tensors_in_pimm(workers, epochs):
    with quiet_folder() as folder:
        Trainer(make_config(settings(folder, num_worker=workers, epoch=epochs))).train()


def digits_by_hand(workers, epochs):
    shared = dict(num_workers=workers, persistent_workers=workers > 0, collate_fn=collate_fn)
    loader = DataLoader(DigitsPointCloud("train", jitter=0.02), 32, True, drop_last=True, **shared)
    held_out = DataLoader(DigitsPointCloud("val"), 128, **shared)
    model = DigitsPointNet()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            model(batch)["loss"].backward()
            optimizer.step()
            scheduler.step()
        model.eval()
        with torch.no_grad():
            sum((model(batch)["cls_logits"].argmax(1) == batch["category"]).sum().item() for batch in held_out)


def digits_in_pimm(workers, epochs):
    with quiet_folder() as folder:
        options = dict(save_path=f"{folder}/run", num_worker=workers, epoch=epochs, device="cpu")
        Trainer(load_config("digits/point_cls", options)).train()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for title, jobs in [("tensors", (tensors_by_hand, tensors_in_pimm)), ("digits", (digits_by_hand, digits_in_pimm))]:
        for workers in (0, 2):
            rivals = {
                name: partial(job, workers, args.epochs) for name, job in zip(("by hand", "pimm"), jobs, strict=True)
            }
            report(f"Whole job: {title}, {workers} workers", compare(rivals, args.rounds))


if __name__ == "__main__":
    main()
