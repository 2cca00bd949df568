"""The progress bars at the foot of the terminal. Training, validation and indexing share them, and lines go above."""

import os
import threading
from typing import Any


class Bars:
    """Any thread may call it. `rich` is imported when the first bar is shown."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._display: Any = None
        self._lock = threading.RLock()

    def show(self, bar: Any, label: str, done: int, total: int | None, text: str) -> Any:
        """Draw `bar` anew or, for None, add one. Returns it."""
        with self._lock:
            if self._display is None:
                self._display = _new_display()
            if bar is None:
                bar = self._display.add_task(label, text=text)
            self._display.update(bar, description=label, completed=done, total=total, text=text, refresh=True)
            return bar

    def remove(self, bar: Any) -> None:
        with self._lock:
            self._display.remove_task(bar)
            self._display.refresh()
            if not self._display.tasks:
                self._display.stop()
                self._display = None

    def print_above(self, line: str) -> bool:
        """Print a line above the bars. False if none is shown, and so nothing was printed."""
        with self._lock:
            if self._display is None:
                return False
            self._display.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
            return True


def _new_display() -> Any:
    from rich import progress, table

    label = progress.TextColumn("{task.description}", markup=False)
    text = progress.TextColumn("{task.fields[text]}", markup=False, table_column=table.Column(overflow="fold"))
    display = progress.Progress(label, progress.BarColumn(20), text, auto_refresh=False, transient=True)
    display.start()
    return display


bars = Bars()
