"""`pimm report`: write one HTML page that shows and compares runs.

Example:
  pimm report exp/first exp/second
"""

import argparse

from pimm.utils.fs import local_output
from pimm.utils.fs.outputs import check_page, write_page
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a folder of runs")
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not a page of pimm's")


def run(args: argparse.Namespace) -> int:
    from pimm.diagnostics.report import read_runs, render_page

    output = local_output(args.output)
    check_page(output, args.overwrite)
    runs = read_runs(args.runs)
    size = write_page(output, render_page(runs))
    for run in runs:
        show(printable(f"{run.name}: {run.status}, {run.step} steps, {len(run.curves)} tags"))
        for note in run.notes:
            show(printable(f"{run.name}: {note}"), is_warning=True)
    show(printable(f"Wrote {output} ({size / 1e6:.2f} MB). Open it in a browser."))
    return 0
