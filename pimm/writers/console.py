"""`train.log` gets every line. A terminal shows a progress bar, and a pipe a few step lines a second."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from pimm.utils.logger import printable, show, stamp
from pimm.utils.terminal import bars
from pimm.utils.timer import clock_text
from pimm.writers.records import Row

FILE = "train.log"
_PIPE_INTERVAL = 0.5
_MOST_METRICS_IN_BAR = 5
# Tags that the bar leaves to the logs, since they say little at a glance.
_UNSHOWN = ("resources/", "grad_norm/layers/", "data/", "val", "test/", "spike/", "params/")


@dataclass(slots=True)
class Line:
    """A step's line, before rendering: `render(text, values)` gives its words."""

    render: Callable[[str, dict[str, Any]], str]
    text: str
    values: dict[str, Any]
    time: float


class Position(NamedTuple):
    """Where the run is, for the bar."""

    label: str
    step: int
    total: int | None


class Console:
    """Writes lines to `train.log` and to the terminal or pipe."""

    name = FILE

    def __init__(self, folder: Path, position: Callable[[], Position]) -> None:
        self._file = open(folder / FILE, "a", encoding="utf-8")  # noqa: SIM115
        self._position = position
        self._shown_at = -_PIPE_INTERVAL
        self._unshown: str | None = None
        self._latest: dict[str, float] = {}
        self._start: tuple[float, int] | None = None
        self._bar: Any = None
        self._wants_bar = sys.stdout.isatty()

    def record(self, text: str) -> None:
        """Write to the file alone."""
        self._file.write(text + "\n")
        self._file.flush()

    def message(self, line: str, is_warning: bool) -> None:
        if not self._wants_bar:
            self._show_step_line()
            self._unshown = None  # It would come out of order later.
        show(line, is_warning)
        self.record(line)

    def write_lines(self, lines: list[Line]) -> None:
        stamps = {second: stamp(second) for second in {int(line.time) for line in lines}}
        texts = [f"{stamps[int(line.time)]} {line.render(line.text, line.values)}" for line in lines]
        self._unshown = printable(texts[-1])
        self.record(printable("\n".join(texts)))

    def note_rows(self, rows: list[Row]) -> None:
        """Keep the latest value of each tag, for the bar."""
        if self._wants_bar:
            for row in rows:
                self._latest.update(row.values)

    def refresh(self) -> None:
        """Redraw the bar or, in a pipe, print the newest step line if one is due."""
        if self._wants_bar:
            self._draw_bar()
        else:
            self._show_step_line()

    def _show_step_line(self) -> None:
        if self._unshown is not None and monotonic() - self._shown_at >= _PIPE_INTERVAL:
            show(self._unshown)
            self._shown_at = monotonic()
            self._unshown = None

    def _draw_bar(self) -> None:
        label, step, total = self._position()
        if self._start is None or step == self._start[1]:
            self._start = (monotonic(), step)
            return
        started_at, first_step = self._start
        speed = (step - first_step) / (monotonic() - started_at)
        parts = [f"{step}/{total or '?'}", *self._metrics()]
        parts.append(f"{speed:.3g} steps/s" if speed < 100 else f"{speed:.0f} steps/s")
        if total:
            parts.append(f"{clock_text(max(total - step, 0) / speed)} left")
        self._bar = bars.show(self._bar, label, step, total, printable("  ".join(parts)))

    def _metrics(self) -> list[str]:
        """The loss, the learning rate, the model's other outputs and what the user's hooks log."""
        by_name = {}
        for tag, value in list(self._latest.items()):
            name = tag.rpartition("/")[2]
            if tag.startswith("train_batch/") or (not tag.startswith(_UNSHOWN) and name not in by_name):
                by_name[name] = value
        if "params/lr" in self._latest:
            by_name["lr"] = self._latest["params/lr"]
        names = sorted(by_name, key=lambda name: (name != "loss", name != "lr"))
        return [f"{name} {by_name[name]:.4g}" for name in names[:_MOST_METRICS_IN_BAR]]

    def end_progress(self) -> None:
        """Take the bar down, and print the last step line."""
        if self._bar is not None:
            bars.remove(self._bar)
        if self._unshown is not None:
            show(self._unshown)
        self._bar = None
        self._unshown = None
        self._wants_bar = False

    def close(self) -> None:
        self.end_progress()
        self._file.close()
