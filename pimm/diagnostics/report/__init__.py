"""One self-contained HTML page about one or more runs. Nothing here imports torch."""

from pimm.diagnostics.report.page import render_page
from pimm.diagnostics.report.runs import Run, read_runs

__all__ = ["Run", "read_runs", "render_page"]
