"""Counts what loading skips, drops or truncates.

The counts travel with the step being loaded, from a worker too. The trainer adds them up when it takes the step, so
reading ahead and resuming count nothing twice.
"""

import threading

#: A counter's name, the amount, and perhaps a note.
Event = tuple[str, int, str | None]

_local = threading.local()


def count(name: str, amount: int = 1, note: str | None = None) -> None:
    """Add to the counter that is logged as `data/<name>`. A `note` is logged as a warning."""
    vars(_local).setdefault("events", []).append((name, amount, note))


def collect() -> list[Event]:
    """Take what this thread has counted since the last call."""
    return vars(_local).pop("events", [])
