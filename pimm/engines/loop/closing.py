"""Closes a job's parts, whatever ended it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from pimm.engines.loop.signals import Stopped

logger = logging.getLogger("pimm")

Closers = Callable[[], Iterable[Callable[[], None]]]


@contextmanager
def closing_all(closers: Closers) -> Iterator[None]:
    """After the block, call every one of `closers()`. The first failure is raised, and the later ones are logged."""
    try:
        yield
    except Stopped:
        _close(closers, has_failed=False)
        raise
    except BaseException:
        _close(closers, has_failed=True)
        raise
    _close(closers, has_failed=False)


def _close(closers: Closers, has_failed: bool) -> None:
    first = None
    for close in closers():
        try:
            close()
        except Exception as error:
            if has_failed or first is not None:
                logger.error("A further error came up while closing.", exc_info=error)
            else:
                first = error
    if first is not None:
        raise first
