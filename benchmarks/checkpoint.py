"""How long the training thread stalls for a checkpoint, against one copy of its tensors into existing memory."""

import argparse
import time
import warnings

import psutil
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.harness import compare, quiet_folder, report
from benchmarks.workload import MLP, settings
from pimm import HookBase
from pimm.config import make_config
from pimm.engines.train import Trainer


class Heavy(MLP):
    def __init__(self, megabytes):
        super().__init__()
        self.ballast = nn.ParameterList(torch.rand(megabytes * 2500) for _ in range(100))


class Race(HookBase):
    def __init__(self, rounds):
        self.rounds = rounds

    def save(self):
        started = time.perf_counter()
        self.trainer.checkpointer.save(["model_best"])
        stall = time.perf_counter() - started
        self.trainer.wait_for_checkpoints()
        return stall

    def before_train(self):
        self.before = psutil.Process().memory_info().rss

    def after_step(self):
        time.sleep(1)  # As long as a real step might take.
        if self.trainer.global_step == 3:
            self.race()

    def race(self):
        state, folder = self.trainer.module.state_dict(), self.trainer.cfg.save_path
        self.first = self.save()
        self.save()
        self.extra = (psutil.Process().memory_info().rss - self.before) / sum(
            tensor.nbytes for tensor in state.values()
        )
        copies = [tensor.clone() for tensor in state.values()]
        stager = DefaultStager(StagingOptions(False, False, False, False))  # Reuses its buffers, and needs no GPU.

        def asynchronous():
            started = time.perf_counter()
            future = dcp.async_save(state, checkpoint_id=f"{folder}/dcp", async_stager=stager, no_dist=True)
            stall = time.perf_counter() - started
            future.result()
            return stall

        rivals = {
            "one copy in memory": lambda: torch._foreach_copy_(copies, list(state.values())),
            "pimm": self.save,
            "torch's async_save, buffer reused": asynchronous,
            "torch.save": lambda: torch.save(state, f"{folder}/plain.pth"),
        }
        self.seconds = compare(rivals, self.rounds)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with quiet_folder() as folder:
        hooks = [dict(type=Race, rounds=args.rounds), dict(type="CheckpointSaver")]
        changes = dict(model=dict(type=Heavy, megabytes=args.megabytes), hooks=hooks)
        trainer = Trainer(make_config(settings(folder, max_iter=3, **changes)))
        trainer.train()
    race = trainer.hooks[0]
    report(f"Stall for a {args.megabytes} MB checkpoint", race.seconds, "at most 1.3x")
    print(f"  The first save: {race.first:.3f} s. Extra memory: {race.extra:.2f} copies.")


if __name__ == "__main__":
    main()
