"""Replay in the trainer, with one worker: behind a slow source, behind a fast one, and over many batches."""

import argparse
from functools import partial

import torch

from benchmarks.growth import Memory, train
from benchmarks.harness import compare, quiet_folder, report
from benchmarks.workload import BATCH, MLP, Tensors, from_first_forward
from pimm.config import default_hooks

WIDTH = 16384


def replayed(factor):
    return factor and dict(cache_size=32, augment=dict(type="duplicate_batches", n=factor))


def seconds_a_step(batches, factor, delay=0.0):
    """Timed until the logs are closed. `delay` is the source's time for a batch."""
    model = MLP(WIDTH)
    data = dict(train=dict(type=Tensors, size=batches * BATCH, delay=delay), replay=replayed(factor))
    with quiet_folder() as folder:
        job = partial(train, folder, model=dict(type=lambda: model), data=data, num_worker=1)
        return from_first_forward(model, job) / (batches * (factor or 1))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=400)
    parser.add_argument("--long", type=int, default=100_000, help="batches over which memory is watched")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    rivals = {
        "no replay": partial(seconds_a_step, args.batches, None),
        "replay": partial(seconds_a_step, args.batches, 1),
    }
    fast = compare(rivals, 6 * args.rounds)
    report("Replay: a fast source and a factor of 1, time a step", fast, "at most 1.05x")
    delay = 4 * sorted(fast["no replay"])[len(fast["no replay"]) // 2]
    rivals = {name: partial(seconds_a_step, args.batches, n, delay) for name, n in (("no replay", None), ("replay", 4))}
    title = "Replay: a source 4 times slower than the step and a factor of 4, steps a second"
    report(title, compare(rivals, args.rounds, warmup=0), "at least 3.7x", speed=True)
    with quiet_folder() as folder:
        hooks = [*default_hooks(), dict(type=Memory, steps=[args.long // 10, args.long])]
        data = dict(train=dict(type=Tensors, size=args.long * BATCH), replay=replayed(4))
        memory = train(folder, data=data, hooks=hooks, max_iter=args.long).hooks[-1]
    memory.show("Replay: memory")


if __name__ == "__main__":
    main()
