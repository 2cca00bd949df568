"""Shows how far long work has come: as a bar on a terminal, and as a plain line now and then in a pipe or a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pimm.utils import comm
from pimm.utils.terminal import bars

Item = TypeVar("Item")
logger = logging.getLogger("pimm")

_SECONDS_BEFORE_BAR = 0.3
_SECONDS_BETWEEN_LINES = 10


def track(items: Iterable[Item], total: int | None, label: str) -> Iterator[Item]:
    """Yield `items`, and show the progress through them."""
    with progress_bar(label, total) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each of `total` items. Only rank 0 shows anything, and quick work nothing."""
    progress = _Progress(label, total)
    try:
        yield progress.advance
    finally:
        progress.close()


class _Progress:
    def __init__(self, label: str, total: int | None) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._shown_at = time.monotonic()
        self._has_terminal = sys.stdout.isatty()
        self._bar: Any = None

    def advance(self) -> None:
        self._done += 1
        interval = _SECONDS_BEFORE_BAR if self._has_terminal else _SECONDS_BETWEEN_LINES
        if time.monotonic() - self._shown_at < interval or not comm.is_main_process():
            return
        self._shown_at = time.monotonic()
        text = f"{self._done:,}" if self._total is None else f"{self._done:,}/{self._total:,}"
        if self._has_terminal:
            self._bar = bars.show(self._bar, self._label, self._done, self._total, text)
        else:
            logger.info(f"{self._label}: {text}")

    def close(self) -> None:
        if self._bar is not None:
            bars.remove(self._bar)
