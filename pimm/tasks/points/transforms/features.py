"""Transforms that drop or rescale per-point features."""

from collections.abc import Mapping, Sequence

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import (
    Sample,
    as_names,
    chance,
    checked_numbers,
    checked_share,
    describe,
    floats,
)
from pimm.utils.errors import ConfigError


@TRANSFORMS.register_module()
class RandomColorDrop:
    """With chance `p`, multiplies all of `color` by `color_augment`."""

    def __init__(self, p: float = 0.2, color_augment: float = 0.0) -> None:
        self.p = checked_share("p", p)
        self.color_augment = color_augment

    def __call__(self, sample: Sample) -> Sample:
        if "color" in sample and chance(self.p):
            sample["color"] = floats(sample["color"]) * self.color_augment
        return sample


class _RowDrop:
    key: str

    def __init__(self, drop_ratio: float = 0.2, drop_application_ratio: float = 0.5) -> None:
        self.drop_ratio = checked_share("drop_ratio", drop_ratio)
        self.drop_application_ratio = checked_share("drop_application_ratio", drop_application_ratio)

    def __call__(self, sample: Sample) -> Sample:
        if self.key in sample and chance(self.drop_application_ratio):
            values = sample[self.key] = np.array(sample[self.key])
            values[np.random.permutation(len(values))[: int(len(values) * self.drop_ratio)]] = 0
        return sample


@TRANSFORMS.register_module()
class RandomDropColor(_RowDrop):
    """With chance `drop_application_ratio`, zeroes `color` at a share `drop_ratio` of the points."""

    key = "color"


@TRANSFORMS.register_module()
class RandomDropNormal(_RowDrop):
    """With chance `drop_application_ratio`, zeroes `normal` at a share `drop_ratio` of the points."""

    key = "normal"


@TRANSFORMS.register_module()
class LogTransform:
    """Maps each of `keys` to -1..1, from 0..`max_val` by log(1 + x / `min_val`).

    Without `log`, it maps linearly from `min_val`..`max_val`. `clip` first clamps to the range.
    """

    def __init__(
        self,
        min_val: float = 0.01,
        max_val: float = 20.0,
        log: bool = True,
        keys: str | Sequence[str] = ("energy",),
        clip: bool = False,
    ) -> None:
        if min_val >= max_val or (log and min_val <= 0):
            raise ConfigError(f"min_val={min_val} must lie below max_val={max_val}, and with log=True above 0.")
        self.min_val = min_val
        self.max_val = max_val
        self.log = log
        self.clip = clip
        self.keys = as_names(keys)

    def __call__(self, sample: Sample) -> Sample:
        for key in self.keys:
            if key not in sample:
                raise ValueError(f"{describe(sample)} has no {key!r}, which LogTransform asks for.")
            sample[key] = 2 * self._share(floats(sample[key])) - 1
        return sample

    def _share(self, values: np.ndarray) -> np.ndarray:
        if self.clip:
            values = values.clip(0 if self.log else self.min_val, self.max_val)
        if self.log:
            return np.log1p(values / self.min_val) / float(np.log1p(self.max_val / self.min_val))
        return (values - self.min_val) / (self.max_val - self.min_val)


@TRANSFORMS.register_module()
class NormalizeFeatures:
    """Maps the usual range of each feature onto 0 to 1, and clamps outliers to -1 and 2.

    Args:
        ranges: For each key, the low and the high end of every column, as in `dict(strength=[[0], [0.02]])`.
    """

    def __init__(self, ranges: Mapping[str, Sequence[Sequence[float]]]) -> None:
        form = "[low, high], each with one number a column"
        self.ranges = {key: checked_numbers(f"ranges.{key}", ends, (2, None), form) for key, ends in ranges.items()}

    def __call__(self, sample: Sample) -> Sample:
        for key, (low, high) in self.ranges.items():
            if key in sample:
                values = np.asarray(sample[key]).reshape(len(sample[key]), -1)
                shares = (values - low) / np.where(high > low, high - low, 1)
                sample[key] = shares.clip(-1, 2).astype(np.float32)
        return sample
