"""`pimm report` on a run of a million steps, against only parsing its log line by line, and its growth."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, report
from benchmarks.packing import show_growth
from pimm.diagnostics.report import read_runs, render_page
from pimm.writers.jsonl import FILE, JsonlSink
from pimm.writers.records import Row


def write_run(folder, steps, tags):
    """A log with `tags` values at each step, and one more every thousand."""
    folder.mkdir()
    sink, draws = JsonlSink(folder), np.random.default_rng(0)
    names = [f"train_batch/value_{number}" for number in range(tags)]
    for start in range(1, steps + 1, 1000):
        values = (draws.random((min(1000, steps + 1 - start), tags)) / start**0.5).tolist()
        rows = [Row(step, dict(zip(names, row, strict=True)), None, 0) for step, row in enumerate(values, start)]
        rows[-1].values["val/loss"] = values[-1][0]
        sink.write_rows(rows)
    sink.close()
    return folder


def parse_lines(folder):
    with open(folder / FILE) as file:
        for line in file:
            json.loads(line)


def command(folder):
    words = [sys.executable, "-m", "pimm", "report", str(folder), "--output", str(folder / "report.html")]
    subprocess.run(words, check=True, capture_output=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args(argv).steps
    with tempfile.TemporaryDirectory() as root:
        runs = {}
        for size, tags in ((steps, 4), (max(steps // 1000, 1), 1000)):
            runs[size] = folder = write_run(Path(root, f"{size}-{tags}"), size, tags)
            rivals = {
                "json.loads on each line": lambda folder=folder: parse_lines(folder),
                "pimm report, the whole command": lambda folder=folder: command(folder),
            }
            report(f"Report of {size:,} steps with {tags:,} tags", compare(rivals, rounds=3, warmup=0), "seconds")
            print(f"  the page has {(folder / 'report.html').stat().st_size / 1e6:.2f} MB")
        sizes = {steps // 10: write_run(Path(root, "short"), steps // 10, 4), steps: runs[steps]}
        rivals = {f"{size:,} steps": lambda run=run: render_page(read_runs([run])) for size, run in sizes.items()}
        show_growth("the report", rivals, rounds=3)


if __name__ == "__main__":
    main()
