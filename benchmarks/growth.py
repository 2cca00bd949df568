"""Time and memory at a usual size and at ten times it. `packing` and `shards` do the same for lengths and shards."""

import argparse
import json
import time
import tracemalloc
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.harness import compare, quiet_folder, report
from benchmarks.workload import Tensors, settings
from pimm import HookBase
from pimm.config import default_hooks, make_config
from pimm.datasets.sources.decoding import Limits
from pimm.engines.train import Trainer
from pimm.tasks.language.data.records import RecordFile

ROLES = ("user", "assistant")


class Memory(HookBase):
    """Notes the time and the process's memory at some steps."""

    draws_random = False

    def __init__(self, steps):
        self.steps, self.notes = set(steps), []

    def before_train(self):
        self.started = time.perf_counter()

    def after_step(self):
        if self.trainer.global_step in self.steps:
            memory = psutil.Process().memory_info().rss / 2**20
            self.notes.append((self.trainer.global_step, time.perf_counter() - self.started, memory))

    def show(self, title):
        print(f"\n{title}")
        for step, seconds, memory in self.notes:
            print(f"  after {step:>9,} steps {seconds:>9.1f} s {memory:>8.1f} MiB")


class Idle(HookBase):
    def after_step(self):
        pass


class Tags(HookBase):
    def __init__(self, count):
        self.tags = [f"layer/{index}" for index in range(count)]

    def after_step(self):
        self.trainer.log(dict.fromkeys(self.tags, 1 / self.trainer.global_step))


def train(folder, **changes):
    trainer = Trainer(make_config(settings(folder, **changes)))
    trainer.train()
    return trainer


def fresh(**changes):
    with quiet_folder() as folder:
        train(folder, **changes)


def side_by_side(title, cases, rounds):
    report(title, compare({name: partial(fresh, **changes) for name, changes in cases.items()}, rounds))
    for name, changes in cases.items():
        tracemalloc.start()
        fresh(**changes)
        print(f"  {name}: at most {tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB of Python and NumPy objects")
        tracemalloc.stop()


def long_run(steps, rounds):
    shared = dict(batch_size=1, data=dict(train=dict(type=Tensors, size=2 * steps)))
    with quiet_folder() as short, quiet_folder() as long:
        hooks = [*default_hooks(), dict(type=Memory, steps=[steps // 10, steps])]
        memory = train(long, **shared, max_iter=steps, hooks=hooks).hooks[-1]
        ends = {short: train(short, **shared, max_iter=10).global_step, long: steps}

        def one_more_step(folder):
            ends[folder] += 1
            train(folder, **shared, max_iter=ends[folder], resume=True)

        seconds = compare({f"at step {end:,}": partial(one_more_step, run) for run, end in ends.items()}, 3 * rounds)
    memory.show("A long run, every step logged")
    report("Resuming, one step, and saving", seconds, "the same")


def json_list(counts=(30_000, 300_000)):
    chat = json.dumps({"messages": [{"role": role, "content": 'a "quoted" [word], ' * 25} for role in ROLES]})
    print("\nOpening a JSON list")
    for count in counts:
        with quiet_folder() as folder:
            size = Path(folder, "chats.json").write_text(f"[{', '.join([chat] * count)}]")
            tracemalloc.start()
            RecordFile(f"{folder}/chats.json", Limits()).record(count - 1)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        print(f"  {size / 1e6:.0f} MB: at most {peak / 2**20:.1f} MiB of Python and NumPy objects")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    long_run(args.steps, args.rounds)
    json_list()
    sizes = {f"{size:,} samples": dict(data=dict(train=dict(type=Tensors, size=size))) for size in (10**7, 10**8)}
    hooks = {f"{count} hooks": dict(hooks=[*default_hooks(), *[dict(type=Idle)] * count]) for count in (5, 50)}
    tags = {f"{count:,} tags": dict(hooks=[*default_hooks(), dict(type=Tags, count=count)]) for count in (100, 1000)}
    for cases in (sizes, hooks, tags):
        title = f"A job of 1,000 steps: {' and '.join(cases)}"
        side_by_side(title, {name: changes | dict(max_iter=1000) for name, changes in cases.items()}, args.rounds)


if __name__ == "__main__":
    main()
