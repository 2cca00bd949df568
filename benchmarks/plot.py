"""Draws the trainers' ratios from a file that `BENCH_RESULTS=FILE python -m benchmarks` has written."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

PANELS = ("Step, logged every step", "Step, logged every 50 steps", "Start to the first step")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("output", metavar="PNG")
    args = parser.parse_args(argv)
    results = {row["title"]: row["ratios"] for row in map(json.loads, Path(args.results).read_text().splitlines())}
    names = list(results[PANELS[0]])[1:]
    figure = Figure((10, 2.9), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        for row, name in enumerate(names):
            ratios = results[title][name]
            middle = statistics.median(ratios)
            axes.barh(row, middle, color="#1f6feb" if name == "pimm" else "#b4b9c2")
            axes.plot([min(ratios), max(ratios)], [row, row], color="black", linewidth=0.8)
            axes.annotate(f"{middle:.2f}×", (max(ratios), row), (4, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="black", linewidth=0.6, linestyle="--")
        axes.set(title=title, xlabel="time over a bare loop's", ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
