"""Turns SIGTERM, SIGINT and SIGUSR1 into a request to save and stop after the current step."""

import os
import signal
import threading
from time import monotonic
from typing import Any

from pimm.utils.process import STOP_SIGNALS


class Stopped(SystemExit):
    """Training saved and stopped on a signal. The exit status is 128 plus its number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopSignals:
    """`number` is that of the first signal, or 0. A second SIGINT leaves at once."""

    def __init__(self) -> None:
        self.number = 0
        self._interrupted_at: float | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()
        self.stops_at_once = False

    def received(self) -> int:
        return self.number

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def uninstall(self) -> None:
        for number, previous in self._previous.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
        self._previous = {}

    def stop_at_once(self) -> None:
        """From here on a signal raises `Stopped` wherever the program is."""
        self.stops_at_once = True
        if self.number:
            raise Stopped(self.number)

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # Inherited by a process that a hook or a loader forked.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if self.stops_at_once:
            self.stops_at_once = False
            raise Stopped(number)
        if number == signal.SIGINT:
            # A rank may get one interrupt twice: directly, and forwarded by its launcher.
            echo = 1.0 if "TORCHELASTIC_RUN_ID" in os.environ else 0.0
            if self._interrupted_at is None:
                self._interrupted_at = monotonic()
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to leave without saving.\n")
            elif monotonic() - self._interrupted_at >= echo:
                if os.isatty(1):
                    os.write(1, b"\x1b[?25h\n")  # The progress bar hid the cursor.
                os._exit(128 + number)
        self.number = self.number or number
