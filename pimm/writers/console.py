"""`train.log` gets every line. A terminal shows a progress bar, and a pipe a few step lines a second."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from pimm.utils.logger import printable, show, stamp
from pimm.utils.timer import clock_text

FILE = "train.log"
_PIPE_INTERVAL = 0.5


@dataclass(slots=True)
class Line:
    """A step's line, before rendering: `render(text, values)` gives its words."""

    render: Callable[[str, dict[str, Any]], str]
    text: str
    values: dict[str, Any]
    time: float


class Progress(NamedTuple):
    label: str
    step: int
    total: int | None


class Console:
    """`progress` tells the bar where the run is."""

    name = FILE

    def __init__(self, folder: Path, progress: Callable[[], Progress]) -> None:
        self.file = open(folder / FILE, "a", encoding="utf-8")  # noqa: SIM115
        self.progress = progress
        self._shown_at = -_PIPE_INTERVAL
        self._unshown: str | None = None
        self._loss: float | None = None
        self._start: tuple[float, int] | None = None
        self._bar: Any = None
        self._wants_bar = sys.stdout.isatty()

    def record(self, text: str) -> None:
        """Write to the file alone."""
        self.file.write(text + "\n")
        self.file.flush()

    def message(self, line: str, is_warning: bool) -> None:
        if self._bar is not None:
            self._bar.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            self._show_step_line()
            self._unshown = None  # It would come out of order later.
            show(line, is_warning)
        self.record(line)

    def write_lines(self, lines: list[Line]) -> None:
        stamps = {second: stamp(second) for second in {int(line.time) for line in lines}}
        texts = [f"{stamps[int(line.time)]} {line.render(line.text, line.values)}" for line in lines]
        self._loss = lines[-1].values.get("train_batch/loss", self._loss)
        self._unshown = printable(texts[-1])
        self.record(printable("\n".join(texts)))

    def refresh(self) -> None:
        """Redraw the bar or, in a pipe, print the newest step line if one is due."""
        if self._wants_bar:
            self._draw_bar()
        else:
            self._show_step_line()

    def _show_step_line(self) -> None:
        if not self._wants_bar and self._unshown is not None and monotonic() - self._shown_at >= _PIPE_INTERVAL:
            show(self._unshown)
            self._shown_at, self._unshown = monotonic(), None

    def _draw_bar(self) -> None:
        label, step, total = self.progress()
        if self._start is None or step == self._start[1]:
            self._start = (monotonic(), step)
            return
        if self._bar is None:
            from rich import progress

            text = progress.TextColumn("{task.description}", markup=False)
            figures = progress.TextColumn("{task.fields[figures]}", markup=False)
            self._bar = progress.Progress(text, progress.BarColumn(20), figures, auto_refresh=False, transient=True)
            self._bar.add_task("", figures="")
            self._bar.start()
        rate = (step - self._start[1]) / (monotonic() - self._start[0])
        figures_text = [f"{step}/{total or '?'}", f"{rate:.3g} steps/s" if rate < 100 else f"{rate:.0f} steps/s"]
        if self._loss is not None:
            figures_text.insert(1, f"loss {self._loss:.4f}")
        if total:
            figures_text.append(f"{clock_text(max(total - step, 0) / rate)} left")
        self._bar.update(
            0, description=label, completed=step, total=total, figures="  ".join(figures_text), refresh=True
        )

    def end_progress(self) -> None:
        """Take the bar down or, in a pipe, print the last step line."""
        if self._bar is not None:
            self._bar.stop()
        if self._unshown is not None:
            show(self._unshown)
        self._bar, self._unshown, self._wants_bar = None, None, False

    def close(self) -> None:
        self.end_progress()
        self.file.close()
