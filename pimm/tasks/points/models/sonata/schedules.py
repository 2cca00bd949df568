"""The values that change over a run. Each is a function of the step, so a resume needs no state for them."""

import math
from typing import NamedTuple


class WarmUp(NamedTuple):
    """Rises linearly from `start` to `base` over the share `ratio` of the run."""

    start: float
    base: float
    ratio: float

    def at(self, step: int, total: int) -> float:
        steps = int(total * self.ratio)
        if step >= steps:
            return self.base
        return self.start + (self.base - self.start) * step / max(steps - 1, 1)


def cosine(first: float, last: float, step: int, total: int) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * step / total)) / 2


class Settings(NamedTuple):
    """The values of one step."""

    mask_size: float
    mask_ratio: float
    teacher_temp: float
    momentum: float
