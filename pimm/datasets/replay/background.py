"""A thread that reads an iterator a little ahead, and that can be ended while the iterator is blocked."""

import ctypes
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pimm.datasets.workers import stop_workers

logger = logging.getLogger("pimm")

_AHEAD = 2
_PATIENCE = 1.0


class _Interrupted(BaseException):
    """Raised inside the thread to end it."""


class Background:
    """`error` is set as soon as the iterator fails. The thread is a daemon, so it never holds up the interpreter."""

    def __init__(self, items: Iterator[Any], name: str) -> None:
        self.error: BaseException | None = None
        self._ready: deque[Any] = deque()
        self._changed = threading.Condition()
        self._has_ended = self._is_closed = self._is_reading = False
        self._thread = threading.Thread(target=self._work, args=(items,), name=name, daemon=True)
        self._thread.start()

    def _work(self, items: Iterator[Any]) -> None:
        try:
            while self._wait_for_room() and (item := next(items, None)) is not None:
                with self._changed:
                    self._is_reading = False
                    self._ready.append(item)
                    self._changed.notify_all()
        except _Interrupted:
            pass
        except BaseException as error:
            self.error = self.error if self._is_closed else error
        with suppress(_Interrupted), self._changed:
            self._has_ended, self._is_reading = True, False
            self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < _AHEAD or self._is_closed)
            self._is_reading = not self._is_closed
            return self._is_reading

    def take(self) -> Any:
        """The next item, or None after the last one, an error or `close`."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._has_ended or self._is_closed)
            self._changed.notify_all()
            return self._ready.popleft() if self._ready else None

    def close(self, iterator: Any = None) -> None:
        """End the thread, and the worker processes of `iterator` if it is one of torch's."""
        with self._changed:
            self._is_closed = True
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is threading.current_thread():
            return
        self._thread.join(0.1)
        with self._changed:
            if self._is_reading:
                self._interrupt(iterator)
        self._thread.join(_PATIENCE)
        stop_workers(iterator)
        if self._thread.is_alive():
            logger.warning(
                f"{self._thread.name}: its source is blocked in a system call. The thread ends when that does."
            )

    def _interrupt(self, iterator: Any) -> None:
        """The exception fires when the thread next runs Python code, so the waits that can be cut short are."""
        ident = self._thread.ident or 0
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(_Interrupted))
        frame = sys._current_frames().get(ident)
        if frame is not None and frame.f_code is threading.Condition.wait.__code__:  # Events, queues and futures.
            with suppress(KeyError, RuntimeError):
                frame.f_locals["waiter"].release()
        elif hasattr(iterator, "_data_queue"):
            iterator._data_queue.put((None, None))
