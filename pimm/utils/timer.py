"""A stopwatch."""

from functools import lru_cache
from time import perf_counter


class Timer:
    """Starts at once."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._banked = 0.0
        self._since: float | None = perf_counter()
        self._laps = 1

    def pause(self) -> None:
        if self._since is None:
            raise ValueError("The timer is already paused.")
        self._banked = self.seconds()
        self._since = None

    def resume(self) -> None:
        if self._since is not None:
            raise ValueError("The timer is not paused.")
        self._since = perf_counter()
        self._laps += 1

    def is_paused(self) -> bool:
        return self._since is None

    def seconds(self) -> float:
        """The running time since the last reset."""
        return self._banked + (0.0 if self._since is None else perf_counter() - self._since)

    def avg_seconds(self) -> float:
        """The mean running time between a start and a pause."""
        return self.seconds() / self._laps


@lru_cache(maxsize=64)
def clock_text(seconds: float) -> str:
    """`01:02:03`. The hours may exceed 24."""
    whole = int(seconds)
    return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}"
