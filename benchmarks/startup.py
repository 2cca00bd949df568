"""From starting the interpreter to the end of the first step. pimm goes through its command line and a config file."""

import argparse
import compileall
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pimm
from benchmarks.harness import compare, quiet_folder, report
from benchmarks.loops import LOOPS

MODEL = """
import os
from benchmarks.workload import MLP

class Once(MLP):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        if self.calls == 2:
            os._exit(77)
        return super().forward(batch)
"""
SCRIPT = """
from benchmarks.loops import LOOPS
from benchmarks.workload import ready_batches

LOOPS[{name!r}](Once(), ready_batches(9), 1, {folder!r})
"""
CONFIG = """
from benchmarks.workload import Tensors
from once import Once

batch_size, num_worker, device = 32, 0, "cpu"
model, data, optimizer = dict(type=Once), dict(train=dict(type=Tensors)), dict(type="SGD", lr=0.01)
"""


def timed(name):
    with quiet_folder() as folder:
        words = ["-c", MODEL + SCRIPT.format(name=name, folder=folder)]
        if name == "pimm":
            Path(folder, "once.py").write_text(MODEL)
            Path(folder, "config.py").write_text(CONFIG)
            words = [
                "-m",
                "pimm",
                "train",
                "--config-file",
                f"{folder}/config.py",
                "--options",
                f"save_path={folder}/run",
            ]
        started = time.perf_counter()
        result = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if result.returncode != 77:
        raise RuntimeError(f"{name} did not reach its second step:\n{result.stderr}")
    return seconds


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args(argv)
    compileall.compile_dir(Path(pimm.__file__).parent, quiet=1)  # As pip has done for torch and the peers.
    names = list(LOOPS)[: 2 if args.no_peers else None]
    report(
        "Start to the first step", compare({name: partial(timed, name) for name in names}, args.rounds), "at most 1.2x"
    )


if __name__ == "__main__":
    main()
