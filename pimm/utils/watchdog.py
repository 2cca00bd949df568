"""Reports an operation that stalls, while it is still stalling."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from pimm.utils import comm

logger = logging.getLogger("pimm")


class PhaseTimer:
    """What one thread is doing. `switch` is cheap enough to call several times a step."""

    def __init__(self, timings: dict[str, list[float]]) -> None:
        self.thread = threading.get_ident()
        self.current: tuple[str | None, float] = (None, 0.0)
        self.reported: tuple[object, float] = (None, 0.0)
        self.timings = timings

    def switch(self, label: str | None) -> float:
        """End the current operation and begin `label`, or nothing. Returns the seconds that the last one took."""
        previous, start = self.current
        now = perf_counter()
        self.current = (label, now)
        seconds = now - start
        if previous is not None:
            timing = self.timings.get(previous) or self.timings.setdefault(previous, [0, 0.0, 0.0])
            timing[0] += 1
            timing[1] += seconds
            if seconds > timing[2]:
                timing[2] = seconds
        return seconds


class OperationWatchdog:
    """Warns, with rank and stack, of an operation that passes `warning_threshold` seconds, and again at each doubling.

    Every `verbose_interval` seconds it logs a summary. `timings` maps a label to [count, total, longest].
    """

    def __init__(self, warning_threshold: float = 100, verbose_interval: float = 600, name: str = "watchdog") -> None:
        if warning_threshold <= 0 or verbose_interval <= 0:
            raise ValueError(
                f"warning_threshold={warning_threshold} and verbose_interval={verbose_interval} must be above 0."
            )
        self.warning_threshold = warning_threshold
        self.verbose_interval = verbose_interval
        self.name = name
        self.timings: dict[str, list[float]] = {}
        #: Labels that are timed, and may take as long as they like.
        self.unwatched_labels: set[str] = set()
        #: For a label, what to add to its warning, such as where a worker is stuck.
        self.details: dict[str, Callable[[], str]] = {}
        self._timers: list[PhaseTimer] = []
        self._last_summary = perf_counter()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def timer(self) -> PhaseTimer:
        """A timer for the calling thread, watched until `close`."""
        timer = PhaseTimer(self.timings)
        with self._lock:
            self._timers.append(timer)
            if self._thread is None:
                self._closed.clear()
                self._thread = threading.Thread(target=self._patrol, name=f"pimm-{self.name}", daemon=True)
                self._thread.start()
        return timer

    @contextmanager
    def watch(self, label: str, verbose_first_n: int = 0) -> Iterator[None]:
        """Watch the block. The first `verbose_first_n` timings of `label` are logged."""
        timer = self.timer()
        timer.switch(label)
        try:
            yield
        finally:
            seconds = timer.switch(None)
            with self._lock:
                self._timers.remove(timer)
            if self.timings[label][0] <= verbose_first_n:
                logger.info(f"{self.name}: {label} took {seconds:.3f} s")

    def inspect(self) -> None:
        """Report what is due now. The watchdog's thread calls this."""
        now = perf_counter()
        for timer in list(self._timers):
            label, start = operation = timer.current
            limit = 2 * timer.reported[1] if timer.reported[0] is operation else self.warning_threshold
            if label is not None and label not in self.unwatched_labels and now - start > limit:
                timer.reported = (operation, now - start)
                frame = sys._current_frames().get(timer.thread)
                stack = "".join(traceback.format_stack(frame)).rstrip() if frame else "(the thread has ended)"
                warning = f"{self.name}: {label} on rank {comm.get_rank()} has run for {now - start:.1f} s, at:"
                logger.warning(f"{warning}\n{stack}\n{self.details.get(label, str)()}".rstrip())
        if now - self._last_summary >= self.verbose_interval and self.timings:
            self._last_summary = now
            parts = [
                f"{k} {n:.0f}x, mean {t / n:.3f} s, max {m:.3f} s" for k, (n, t, m) in list(self.timings.items()) if n
            ]
            logger.info(f"{self.name}: {'; '.join(parts)}")

    def close(self) -> None:
        """Stop the thread. Watching again starts a new one."""
        with self._lock:
            thread, self._thread = self._thread, None
            self._closed.set()
        if thread is not None:
            thread.join()

    def __enter__(self) -> "OperationWatchdog":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _patrol(self) -> None:
        while not self._closed.wait(min(self.warning_threshold / 4, self.verbose_interval / 4, 1.0)):
            self.inspect()
