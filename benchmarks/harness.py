"""Times rivals side by side, taking turns, and prints each one's ratio to the first."""

import gc
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def quiet_folder(parent: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """A temporary folder. What the block prints still costs what it costs, but goes nowhere."""
    saved = [os.dup(1), os.dup(2)]
    with tempfile.TemporaryDirectory(dir=parent) as folder, open(os.devnull, "w") as nowhere:
        try:
            _redirect([nowhere.fileno()] * 2)
            yield folder
        finally:
            _redirect(saved)
            for descriptor in saved:
                os.close(descriptor)


def _redirect(targets: list[int]) -> None:
    for descriptor, (stream, target) in enumerate(zip((sys.stdout, sys.stderr), targets, strict=True), 1):
        stream.flush()
        os.dup2(target, descriptor)


def compare(rivals: Mapping[str, Callable[[], object]], rounds: int = 5, warmup: int = 1) -> dict[str, list[float]]:
    """Seconds per round for each rival. One that returns a float has timed itself."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(-warmup, rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            gc.collect()
            start = time.perf_counter()
            returned = rivals[name]()
            elapsed = returned if isinstance(returned, float) else time.perf_counter() - start
            if turn >= 0:
                seconds[name].append(elapsed)
    return seconds


def report(
    title: str, seconds: Mapping[str, list[float]], target: str = "", speed: bool = False, digits: int = 2
) -> dict[str, float]:
    """Print the median and the range of the per-round ratios of time or, with `speed`, of its inverse.

    With BENCH_RESULTS set, the ratios are also appended to that file as one JSON line.
    """
    base = next(iter(seconds.values()))
    print(f"\n{title}" + (f"  [target: {target}]" if target else ""))
    ratios = {}
    for name, times in seconds.items():
        ratios[name] = [b / t if speed else t / b for b, t in zip(base, times, strict=True)]
        middle, low, high = statistics.median(ratios[name]), min(ratios[name]), max(ratios[name])
        ratio = f"{middle:>7.{digits}f}x  ({low:.{digits}f} to {high:.{digits}f})"
        print(f"  {name:<36}{statistics.median(times):>10.4g} s {ratio}", flush=True)
    _append_result({"title": title, "ratios": ratios})
    return {name: statistics.median(values) for name, values in ratios.items()}


def note_result(title: str, text: str) -> None:
    """Print a result that is no ratio. It goes to BENCH_RESULTS too."""
    print(f"  {title}: {text}", flush=True)
    _append_result({"title": title, "text": text})


def _append_result(result: Mapping[str, object]) -> None:
    if path := os.environ.get("BENCH_RESULTS"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(result) + "\n")
