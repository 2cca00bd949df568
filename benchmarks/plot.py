"""Draws the three jobs' ratios from a file that `BENCH_RESULTS=FILE python -m benchmarks` has written."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

PANELS = ("PTv3 segmentation", "SmolLM2 chat fine-tuning", "Video diffusion from files")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("output", metavar="PNG")
    args = parser.parse_args(argv)
    rows = map(json.loads, Path(args.results).read_text().splitlines())
    results = {row["title"].partition(":")[0]: row["ratios"] for row in rows}
    figure = Figure((8, 4.4), layout="constrained")
    heights = [len(results[title]) for title in PANELS]
    for axes, title in zip(figure.subplots(len(PANELS), sharex=True, height_ratios=heights), PANELS, strict=True):
        for row, (name, ratios) in enumerate(results[title].items()):
            middle = statistics.median(ratios)
            axes.barh(row, middle, color="#1f6feb" if name.startswith("pimm") else "#b4b9c2")
            axes.plot([min(ratios), max(ratios)], [row, row], color="black", linewidth=0.8)
            axes.annotate(f"{middle:.2f}×", (max(ratios), row), (4, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="black", linewidth=0.6, linestyle="--")
        axes.set_title(title, loc="left")
        axes.set_yticks(range(len(results[title])), results[title])
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("time over the hand-written loop's")
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
