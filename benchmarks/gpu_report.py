"""Runs every CUDA test and the GPU benchmarks, and ends with a table to paste into a report."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

# After these, a part counts as hung.
TEST_SECONDS = 1200
BENCHMARK_SECONDS = 180
BENCHMARKS = [
    "step --steps 2000 --rounds 3 --no-peers --device cuda",
    "packed_training --device cuda",
    "device_steps ptv3",
    "device_steps chat",
    "device_steps video",
    "starters segmentation",
    "starters chat",
]


def run(arguments, seconds, **variables):
    """Why the command failed, or None."""
    try:
        status = subprocess.run(
            [sys.executable, "-m", *arguments], env=os.environ | variables, timeout=seconds
        ).returncode
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds} s"
    return f"exit status {status}" if status else None


def junit_rows(file):
    """From pytest's JUnit file."""
    cases = list(ElementTree.parse(file).iter("testcase"))
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped"
    return [("CUDA tests", counts), *((f"{case.get('classname')}::{case.get('name')}", "failed") for case in failed)]


def benchmark_rows(file):
    """From what `harness.report` wrote. The first rival is the base."""
    rows = []
    for result in map(json.loads, file.read_text().splitlines()):
        if "text" in result:
            rows.append((result["title"], result["text"]))
        for name, ratios in list(result.get("ratios", {}).items())[1:]:
            rows.append((f"{result['title']}: {name}", f"{statistics.median(ratios):.2f}x"))
    return rows


def main():
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU here, so there is nothing to run.")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    rows = [("GPUs", gpus), ("Versions", f"torch {torch.__version__}, Python {platform.python_version()}")]
    with tempfile.TemporaryDirectory() as folder:
        tests, results = Path(folder, "tests.xml"), Path(folder, "results.jsonl")
        failures = {"pytest": run(["pytest", "-q", "-m", "gpu", f"--junitxml={tests}"], TEST_SECONDS)}
        for benchmark in BENCHMARKS:
            command = f"benchmarks.{benchmark}".split()
            failures[benchmark] = run(command, BENCHMARK_SECONDS, BENCH_RESULTS=str(results))
        rows += junit_rows(tests) if tests.exists() else []
        rows += benchmark_rows(results) if results.exists() else []
    rows += [(name, reason) for name, reason in failures.items() if reason]
    print("\n| What | Result |\n|---|---|", *(f"| {what} | {result} |" for what, result in rows), sep="\n")
    sys.exit(any(failures.values()))


if __name__ == "__main__":
    main()
