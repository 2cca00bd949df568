"""The pieces that the report's sections share: tables, a run's label, and the order of tags."""

import re
from collections.abc import Iterable, Sequence

from pimm.diagnostics.report.markup import Content, Markup, element, swatch
from pimm.diagnostics.report.runs import SPIKE, Run
from pimm.utils.timer import clock_text

Row = Iterable[Content]


def label(index: int, run: Run) -> list[Markup]:
    """A run's colour and name."""
    return [swatch(index), element("bdi", run.name)]


def note(*text: Content) -> Markup:
    return element("p", *text, class_="note")


def table(header: Sequence[str], rows: Iterable[Row]) -> Markup:
    """A table whose rows stand alone. On a phone each row becomes a block, with the titles beside its cells."""
    body = [
        element("tr", [element("td", cell, data_title=title) for title, cell in zip(header, row, strict=True)])
        for row in rows
    ]
    return _card(header, body, "stacked")


def table_by_run(runs: Sequence[Run], corner: str, rows: Iterable[Row]) -> Markup:
    """A table with one column for each run."""
    header = [corner, *(label(index, run) for index, run in enumerate(runs))]
    body = [element("tr", [element("td", cell) for cell in row]) for row in rows]
    return _card(header, body, None)


def _card(header: Row, body: list[Markup], style: str | None) -> Markup:
    head = element("thead", element("tr", [element("th", title) for title in header]))
    return element("div", element("table", head, element("tbody", body), class_=style), class_="card")


def duration_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 100 else clock_text(seconds)


def tags_of(runs: Sequence[Run]) -> list[str]:
    """Every run's tags, with numbers in their natural order."""
    tags = {tag for run in runs for tag in run.curves if not tag.startswith(SPIKE)}
    return sorted(tags, key=_natural_order)


def _natural_order(tag: str) -> tuple[str, str]:
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(12), tag.lower())
    return padded, tag
