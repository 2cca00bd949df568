"""Gives each file the shape of its bucket: the aspect ratio nearest to its own, and the most frames that it fills."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from pimm.tasks.diffusion.models.protocol import ClipRules
from pimm.utils.errors import ConfigError

#: Width over height, of the formats that cameras and screens have. Upright pictures take their inverses.
_RATIOS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 2.39, 3, 4)
_SAME_RATIO = 0.04  # Two ratios whose logarithms differ by less than this make one bucket.


class ClipShape(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        sides = f"{self.height} x {self.width}"
        return sides if self.frames == 1 else f"{self.frames} x {sides}"


class Buckets:
    """The shapes that a dataset's files may take. `rules` are the model's.

    With `listed=True` they are the usual aspect ratios, within the area of `full`. A listed (height, width) comes with
    every number of frames that the model takes, up to that of `full`. A listed (frames, height, width) is one shape.
    """

    def __init__(self, listed: bool | Sequence[Sequence[int]], full: ClipShape, rules: ClipRules) -> None:
        entries = listed if isinstance(listed, Sequence) else _sides_of_area(full.height, full.width, rules.side_step)
        self.rules = rules
        self.shapes: list[ClipShape] = []
        for entry in entries:
            if len(entry) == 3:
                self.shapes.append(ClipShape(*entry))
            else:
                counts = range(rules.least_frames, full.frames + 1, rules.frame_step)
                self.shapes += [ClipShape(frames, *entry) for frames in counts]
        self.least_frames = min(shape.frames for shape in self.shapes)
        self.most_frames = max(shape.frames for shape in self.shapes)
        self._chosen: dict[tuple[int, int, int], ClipShape | None] = {}

    def shape_for(self, frames: int, height: int, width: int) -> ClipShape | None:
        """The bucket of a file of this size, or None if it has too few frames for any."""
        size = (min(frames, self.most_frames), height, width)
        if size not in self._chosen:
            filled = [shape for shape in self.shapes if shape.frames <= frames]
            self._chosen[size] = _best_of(filled, height, width) if filled else None
        return self._chosen[size]


def _best_of(shapes: list[ClipShape], height: int, width: int) -> ClipShape:
    """By the aspect ratio first, then by the frames, and last the area nearest to the file's."""
    gaps = [_ratio_gap(shape.width / shape.height, width / height) for shape in shapes]
    nearest = [shape for shape, gap in zip(shapes, gaps, strict=True) if gap <= min(gaps) + _SAME_RATIO / 2]
    return min(nearest, key=lambda shape: (-shape.frames, _ratio_gap(shape.height * shape.width, height * width)))


def _ratio_gap(first: float, second: float) -> float:
    return abs(math.log(first / second))


def _sides_of_area(height: int, width: int, step: int) -> list[tuple[int, int]]:
    """A (height, width) for each usual ratio. The given one and its turned form take the place of those near them."""
    sides = [(height, width), (width, height)]
    for ratio in [*_RATIOS, *(1 / ratio for ratio in _RATIOS)]:
        rounded = _rounded_sides(height * width, ratio, step)
        if all(_ratio_gap(rounded[1] / rounded[0], other[1] / other[0]) >= _SAME_RATIO for other in sides):
            sides.append(rounded)
    return list(dict.fromkeys(side for side in sides if side[0] * side[1] <= height * width))


def _rounded_sides(area: int, ratio: float, step: int) -> tuple[int, int]:
    """Multiples of `step` that come nearest to the ratio, and do not exceed the area."""
    exact = (math.sqrt(area / ratio) / step, math.sqrt(area * ratio) / step)
    choices = [(max(math.floor(side), 1) * step, math.ceil(side) * step) for side in exact]
    options = list(product(choices[0], choices[1]))
    within = [(height, width) for height, width in options if height * width <= area] or options[:1]
    return min(within, key=lambda sides: (_ratio_gap(sides[1] / sides[0], ratio), -sides[0] * sides[1]))


def check_buckets(buckets: object, most_numbers: int) -> None:
    """Refuse a `buckets` argument that is neither a flag nor a list of shapes of up to `most_numbers` numbers."""

    def is_shape(entry: object) -> bool:
        has_length = isinstance(entry, list | tuple) and 2 <= len(entry) <= most_numbers
        return has_length and all(isinstance(number, int) and number > 0 for number in entry)  # type: ignore[attr-defined]

    if isinstance(buckets, bool) or (isinstance(buckets, list | tuple) and buckets and all(map(is_shape, buckets))):
        return
    forms = "(height, width)" if most_numbers == 2 else "(height, width) or (frames, height, width)"
    raise ConfigError(f"buckets={buckets!r} must be True, False, or a list of shapes, each {forms}.")
