"""How full `pack_lengths` gets its packs, its speed against `lightbinpack`, and its growth.

`--lengths FILE.csv:CAPACITY` adds a real histogram, with the columns `length` and `count`. A folder stands for the
Wikipedia and SQuAD histograms of Krell et al. (arXiv 2107.02027), under the names in `HISTOGRAMS`.
"""

import argparse
import csv
import tracemalloc
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, report
from pimm.datasets.loading.order import ShuffledOrder
from pimm.datasets.packing import pack_lengths
from pimm.datasets.packing.epochs import PackedOrder
from pimm.datasets.packing.heuristics import best_fit

CAPACITY = 4096
HISTOGRAMS = {"wikipedia_lengths.csv": (512, "99.98%"), "squad_1_1_lengths.csv": (384, "98.5%")}


def log_normal(size):
    return np.random.default_rng(0).lognormal(5.5, 1.0, size).clip(1, CAPACITY).astype(np.int64)


def read_histogram(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = [(int(row["length"]), int(row["count"])) for row in csv.DictReader(file)]
    return np.random.default_rng(0).permutation(np.repeat(*np.array(rows).T))


def problems(entries, size):
    """(name, lengths, capacity, target)."""
    for entry in entries:
        if Path(entry).is_dir():
            for name, settings in HISTOGRAMS.items():
                yield name, read_histogram(Path(entry, name)), *settings
        else:
            path, _, capacity = entry.rpartition(":")
            yield Path(path).name, read_histogram(path), int(capacity), ""
    uniform = np.random.default_rng(0).integers(round(0.2 * CAPACITY), round(0.6 * CAPACITY) + 1, size)
    yield "uniform in 0.2 to 0.6", uniform, CAPACITY, "99.5%"
    yield "log-normal", log_normal(size), CAPACITY, ""


def show_fill(entries, size):
    print(f"\n{'Fill':<26}{'lengths':>12}{'capacity':>10}{'best fit':>10}{'pimm':>10}{'target':>9}")
    for name, lengths, capacity, target in problems(entries, size):
        loads = np.bincount(pack_lengths(lengths, capacity), lengths)
        assert loads.max() <= capacity
        sizes, counts = (values[::-1].tolist() for values in np.unique(lengths, return_counts=True))
        fills = [lengths.sum() / packs / capacity for packs in (best_fit(sizes, counts, capacity).packs, len(loads))]
        print(f"  {name:<24}{len(lengths):>12,}{capacity:>10}{fills[0]:>10.3%}{fills[1]:>10.3%}{target:>9}")


def show_speed(size):
    if not find_spec("lightbinpack"):
        return print('\nlightbinpack is not installed. For the comparison: pip install ".[bench]"')
    from lightbinpack import obfd

    array = log_normal(size)
    as_list = array.tolist()
    rivals = {
        "lightbinpack.obfd, from a list": lambda: obfd(as_list, CAPACITY),
        "pimm, from a list": lambda: pack_lengths(as_list, CAPACITY),
        "pimm, from an array": lambda: pack_lengths(array, CAPACITY),
    }
    report(f"Speed of packing {size:,} log-normal lengths", compare(rivals, rounds=7), "1.5x", speed=True)


def peak_bytes(function):
    """The most that Python and NumPy hold at once during the call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def show_growth(title, rivals, rounds=7):
    report(f"Growth: {title}", compare(rivals, rounds), "10x")
    print("  peak memory: " + ", ".join(f"{peak_bytes(run) / 1e6:.1f} MB for {name}" for name, run in rivals.items()))


def plan_pass(lengths):
    """All that the loader does, given the lengths, before it can hand out the first pack."""
    PackedOrder(ShuffledOrder(len(lengths), 0), lengths, CAPACITY, 0).slots(0, 0, 1)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="*", default=[], metavar="PATH")
    parser.add_argument("--size", type=int, default=1_000_000)
    args = parser.parse_args(argv)
    show_fill(args.lengths, args.size)
    show_speed(args.size)
    sizes = {f"{size:,} lengths": log_normal(size) for size in (args.size, 10 * args.size)}
    show_growth("pack_lengths", {name: partial(pack_lengths, lengths, CAPACITY) for name, lengths in sizes.items()})
    show_growth("planning a pass", {name: partial(plan_pass, lengths) for name, lengths in sizes.items()})


if __name__ == "__main__":
    main()
