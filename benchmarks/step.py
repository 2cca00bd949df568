"""The cost of a step in each trainer, from the first forward until the logs are closed."""

import argparse
import statistics
from functools import partial

import torch

from benchmarks.harness import compare, quiet_folder, report
from benchmarks.loops import LOOPS
from benchmarks.workload import MLP, from_first_forward, ready_batches


def timed(loop, batches, every):
    model = MLP().to(batches[0]["x"].device)
    with quiet_folder() as folder:
        return from_first_forward(model, partial(loop, model, batches, every, folder))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    batches, loops = ready_batches(args.steps, args.device), list(LOOPS.items())[: 2 if args.no_peers else None]
    for every, title, target in [
        (1, "every step", "ahead of every peer"),
        (50, "every 50 steps", "at most 1.4x"),
    ]:
        rivals = {name: partial(timed, loop, batches, every) for name, loop in loops}
        seconds = compare(rivals, args.rounds)
        report(f"Step, logged {title}", seconds, target)
        bare, ours = (1e6 * statistics.median(seconds[name]) / args.steps for name in ("bare loop", "pimm"))
        print(f"  A step takes {bare:.0f} µs in the bare loop, and {ours - bare:.0f} µs more in pimm.")


if __name__ == "__main__":
    main()
