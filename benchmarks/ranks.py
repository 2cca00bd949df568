"""The cost of a step on two CPU ranks, with every step logged, against a hand-written DDP loop that logs nothing."""

import argparse
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import loops
from benchmarks.harness import compare, quiet_folder, report
from benchmarks.workload import MLP, from_first_forward, ready_batches
from pimm.utils import comm


class Counted(MLP):
    """With `loss_count`, the ranks must also exchange their counts, which the hand-written loop does not."""

    def forward(self, batch):
        return super().forward(batch) | {"loss_count": len(batch["y"])}


def by_hand(batches):
    model = MLP()
    return from_first_forward(model, partial(loops.bare, DistributedDataParallel(model), batches))


def in_pimm(batches, kind):
    model = kind()
    with quiet_folder() as folder:
        return from_first_forward(model, partial(loops.pimm, model, batches, 1, comm.broadcast(folder)))


def rank_main(rank, store, args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    batches = ready_batches(args.steps)
    rivals = {"by hand": partial(by_hand, batches), "pimm": partial(in_pimm, batches, MLP)}
    seconds = compare(rivals | {"pimm, with loss_count": partial(in_pimm, batches, Counted)}, args.rounds)
    if rank == 0:
        report("Step on two ranks", seconds)
    comm.leave()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.spawn(rank_main, (store, parser.parse_args(argv)), 2)


if __name__ == "__main__":
    main()
