"""The crash drill: SIGKILL at random moments, each followed by resume="auto", must end like an unbroken run.

Jobs fork from a server that has imported torch, so that the kills fall on pimm's set-up, steps and saves, and not on
imports. After each kill, every checkpoint must be whole and the newest no older than before.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.harness import quiet_folder
from benchmarks.workload import MLP, Tensors, settings
from pimm.checkpoint.files import verify_file
from pimm.checkpoint.store import CheckpointStore
from pimm.checkpoint.weights import read_weights
from pimm.config import make_config
from pimm.engines.train import Trainer


class Noisy(Tensors):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + torch.randn(32) * random.random()}


class Dropping(MLP):
    def forward(self, batch):
        return super().forward(batch | {"x": torch.nn.functional.dropout(batch["x"], 0.2, self.training)})


def rank_main(rank, ranks, store, folder, epochs):
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    os.environ["RANK"] = str(rank)
    hooks = [
        dict(type="InformationWriter"),
        dict(type="ModelEMA"),
        dict(type="ValLossComputation", every_n=7, batch_size=16, select_best=True),
        dict(type="CheckpointSaver", every_n_steps=3),
    ]
    changes = dict(model=dict(type=Dropping, width=2048), hooks=hooks, resume="auto", epoch=epochs, num_worker=ranks)
    changes |= dict(optimizer=dict(type="AdamW"), scheduler=dict(type="OneCycleLR", max_lr=0.01))
    changes |= dict(data=dict(train=dict(type=Noisy, size=640), val=dict(type=Tensors, size=16)))
    with quiet_folder(Path(folder).parent):
        if ranks > 1:
            torch.distributed.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=ranks)
        Trainer(make_config(settings(folder, **changes, gradient_accumulation_steps=2))).train()
    os._exit(0)


def job(folder, ranks, epochs, lifetime=None):
    """Whether it finished before it was killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pimm.engines.train"])
    with tempfile.TemporaryDirectory() as store:
        processes = [
            context.Process(target=rank_main, args=(rank, ranks, store, folder, epochs)) for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        processes[0].join(lifetime)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
    if any(codes):
        raise RuntimeError(f"A job in {folder} failed by itself, with the exit statuses {codes}.")
    return codes[0] == 0


def drill(root, kills, ranks, epochs=10, seed=0):
    """Raises if anything is lost. Returns how many kills fell where."""
    job(f"{root}/warm", ranks, 1)
    started = time.perf_counter()
    job(f"{root}/straight", ranks, epochs)
    span, moments, counts = time.perf_counter() - started, random.Random(seed), Counter()
    while counts["kills"] < kills:
        folder, newest = f"{root}/killed-{counts['runs']}", 0
        store = CheckpointStore(Path(folder, "run/model"))
        while not job(folder, ranks, epochs, moments.uniform(0, span / 2) if counts["kills"] < kills else None):
            for path in store.folder.glob("*.pth"):
                verify_file(path)
            before, newest = newest, max([0, *(step for step, _ in store.steps())])
            if newest < before:
                raise RuntimeError(f"The checkpoint of step {before} was lost.")
            counts.update({"kills": 1, "during a save": store.scratch().exists(), "after progress": newest > before})
        runs = [Path(folder, "run"), Path(root, "straight/run")]
        for name, ema in [("model_last", False), ("model_last", True), ("model_best", False)]:
            torch.testing.assert_close(*(read_weights(run / f"model/{name}.pth", ema) for run in runs), rtol=0, atol=0)
        if len({(run / "metrics.jsonl").read_bytes() for run in runs}) > 1:
            raise RuntimeError(f"The metrics of {folder} differ from the straight run's.")
        counts["runs"] += 1
    return counts


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="for each number of ranks")
    args = parser.parse_args(argv)
    print("\nCrash drill  [target: identical weights and metrics, and no checkpoint lost]")
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as root:
            counts = drill(root, args.kills, ranks)
        print(f"  {ranks} rank(s) passed: {', '.join(f'{count} {name}' for name, count in counts.items())}", flush=True)


if __name__ == "__main__":
    main()
