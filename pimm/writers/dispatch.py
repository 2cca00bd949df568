"""The thread that carries rows, lines and media to the sinks. A sink that fails is reported, and training goes on."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pimm.writers.console import Console, Line
from pimm.writers.records import Row, Sink

logger = logging.getLogger("pimm")

_INTERVAL = 0.5
_BACKLOG = 50_000


class Mark:
    """Resolves, once everything before it is durable, to where the files then ended."""

    def __init__(self) -> None:
        self.future: Future[dict[str, Any]] = Future()


class Dispatcher:
    """`put` is all that the training thread pays for."""

    def __init__(self, sinks: list[Sink], console: Console) -> None:
        self.sinks = sinks
        self.console = console
        self._items: deque[Any] = deque()
        self.put = self._items.append
        self._failures: dict[str, int] = {}
        # The console has a lock of its own, so that a slow sink holds up no message.
        self._console_lock = threading.RLock()
        self._sink_lock = threading.RLock()
        self._lines: deque[Line] = deque()
        self.put_line = self._lines.append
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="pimm-writer", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while not self._closed:
            self._wake.wait(_INTERVAL)
            self._wake.clear()
            self.drain()
            with self._console_lock:
                self._attempt(self.console.name, self.console.refresh)

    def drain(self) -> None:
        """Write everything that waits, on the calling thread."""
        self._drain_lines()
        with self._sink_lock:
            items = [self._items.popleft() for _ in range(len(self._items))]
            for kind, group in itertools.groupby(items, type):
                if kind is Row:
                    rows = list(group)
                    self.console.note_rows(rows)
                    self._to_sinks("write_rows", rows)
                    continue
                for item in group:
                    if isinstance(item, Mark):
                        log_offsets = self._to_sinks("mark")
                        item.future.set_result(
                            {key: value for part in log_offsets if part for key, value in part.items()}
                        )
                    else:
                        self._to_sinks("write_media", item)

    def _drain_lines(self) -> None:
        with self._console_lock:
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                self._attempt(self.console.name, self.console.write_lines, lines)

    def relieve(self) -> None:
        """Keep memory bounded when the sinks are slower than training."""
        if len(self._items) > _BACKLOG:
            self.drain()

    def message(self, line: str, is_warning: bool) -> None:
        """Show and record a log line, after the step lines that came before it."""
        with self._console_lock:
            self._drain_lines()
            self._attempt(self.console.name, self.console.message, line, is_warning)

    def end_progress(self) -> None:
        with self._console_lock:
            self._drain_lines()
            self._attempt(self.console.name, self.console.end_progress)

    def mark(self) -> Future[dict[str, Any]]:
        mark = Mark()
        self.put(mark)
        self._wake.set()
        return mark.future

    def _to_sinks(self, method: str, *args: Any) -> list[Any]:
        return [self._attempt(sink.name, getattr(sink, method), *args) for sink in self.sinks]

    def _attempt(self, name: str, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception as error:
            self._failures[name] = self._failures.get(name, 0) + 1
            if self._failures[name] == 1:
                logger.warning(f"Writing to {name} failed, and training goes on: {type(error).__name__}: {error}")
            return None

    def close(self, failure: str | None = None) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        self.drain()
        self._to_sinks("close", failure is not None)
        for name, count in list(self._failures.items()):
            logger.warning(f"{name} is incomplete: {count} of its writes failed.")
        with self._console_lock:
            if failure is not None:
                self._attempt(self.console.name, self.console.record, failure)
            self._attempt(self.console.name, self.console.close)
