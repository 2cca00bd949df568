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
    """What one thread is doing, and since when. `switch` is cheap enough to call several times a step."""

    def __init__(self, timings: dict[str, list[float]]) -> None:
        self.thread = threading.get_ident()
        self.label: str | None = None
        self.started = 0.0
        #: The start of the operation that the watchdog last warned of, and how long that had run by then.
        self.reported = (-1.0, 0.0)
        self.timings = timings

    def switch(self, label: str | None) -> float:
        """End the current operation and begin `label`, or nothing. Returns the seconds that the last one took."""
        now = perf_counter()
        seconds = now - self.started
        previous = self.label
        self.started = now
        self.label = label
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
            self._warn_if_stalled(timer, now)
        if now - self._last_summary >= self.verbose_interval and self.timings:
            self._last_summary = now
            parts = [
                f"{label} {count:.0f}x, mean {total / count:.3f} s, max {longest:.3f} s"
                for label, (count, total, longest) in list(self.timings.items())
                if count
            ]
            logger.info(f"{self.name}: {'; '.join(parts)}")

    def _warn_if_stalled(self, timer: PhaseTimer, now: float) -> None:
        label = timer.label  # Read before the start, which `switch` sets first.
        started = timer.started
        reported_start, reported_seconds = timer.reported
        limit = 2 * reported_seconds if reported_start == started else self.warning_threshold
        if label is None or label in self.unwatched_labels or now - started <= limit:
            return
        timer.reported = (started, now - started)
        frame = sys._current_frames().get(timer.thread)
        stack = "".join(traceback.format_stack(frame)).rstrip() if frame else "(the thread has ended)"
        lines = [f"{self.name}: {label} on rank {comm.get_rank()} has run for {now - started:.1f} s, at:", stack]
        if label in self.details:
            lines.append(self.details[label]())
        logger.warning("\n".join(lines).rstrip())

    def close(self) -> None:
        """Stop the thread. Watching again starts a new one."""
        with self._lock:
            thread = self._thread
            self._thread = None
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
