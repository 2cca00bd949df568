"""The steps that `skip_steps` names."""

from collections.abc import Iterable
from typing import Any


class StepSet:
    """Step numbers, from 1. Each entry is a number, or a pair (first, last) with both ends included."""

    def __init__(self, entries: Iterable[Any] | None = None) -> None:
        pairs = (entry if isinstance(entry, list | tuple) else (entry, entry) for entry in entries or ())
        self.ranges = [range(first, last + 1) for first, last in pairs]

    def __contains__(self, step: object) -> bool:
        return bool(self.ranges) and any(step in steps for steps in self.ranges)

    def through(self, last: int) -> set[int]:
        """Those up to `last`."""
        return {step for steps in self.ranges for step in range(steps.start, min(steps.stop, last + 1))}
