"""Progress of the work that comes before training."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from pimm.utils import comm

T = TypeVar("T")
logger = logging.getLogger("pimm")

_SECONDS_BETWEEN_LINES = 10


def track(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield `items`. Rank 0 shows a bar on a terminal, and elsewhere logs a line now and then."""
    if not comm.is_main_process():
        yield from items
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track as bar

        yield from bar(items, label, total=total, console=Console(stderr=True), transient=True)
    else:
        last = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                logger.info(f"{label}: {done / total:.0%}")
