"""`pimm report`: write one HTML page that shows and compares runs.

Example:
  pimm report exp/first exp/second
"""

import argparse

from pimm.utils.errors import ConfigError
from pimm.utils.fs import local_output, write_atomically
from pimm.utils.fs.outputs import check_page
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
    page = render_page(runs).encode()
    try:
        write_atomically(output, page)
    except OSError as error:
        raise ConfigError(f"{output} cannot be written: {error.strerror}. Name another file with --output.") from None
    for run in runs:
        show(printable(f"{run.name}: {run.status}, {run.step} steps, {len(run.curves)} tags"))
        for note in run.notes:
            show(printable(f"{run.name}: {note}"), is_warning=True)
    show(printable(f"Wrote {output} ({len(page) / 1e6:.2f} MB). Open it in a browser."))
    return 0
