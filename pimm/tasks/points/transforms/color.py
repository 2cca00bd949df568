"""Transforms of `color`, which runs from 0 to 255. The random ones leave channels after the third alone."""

from collections.abc import Sequence

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import (
    Sample,
    bounds,
    chance,
    checked_numbers,
    checked_share,
    floats,
    gaussian,
    per_column,
)
from pimm.utils.errors import ConfigError

_GREY = np.array([0.2989, 0.587, 0.114], dtype=np.float32)


@TRANSFORMS.register_module()
class NormalizeColor:
    """Divides `color` by 255."""

    def __call__(self, sample: Sample) -> Sample:
        if "color" in sample:
            sample["color"] = floats(sample["color"]) / 255
        return sample


class _Chromatic:
    def __init__(self, p: float) -> None:
        self.p = checked_share("p", p)

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        """New colours, in a new array."""
        raise NotImplementedError

    def __call__(self, sample: Sample) -> Sample:
        if "color" in sample and chance(self.p):
            color = floats(sample["color"])
            rgb = self._change(color[:, :3])
            rgb.clip(0, 255, out=rgb)
            sample["color"] = np.hstack([rgb, color[:, 3:]]) if color.shape[1] > 3 else rgb
        return sample


@TRANSFORMS.register_module()
class ChromaticTranslation(_Chromatic):
    """With chance `p`, adds one uniform offset per channel, within ±255·`ratio`."""

    def __init__(self, p: float = 0.95, ratio: float = 0.05) -> None:
        super().__init__(p)
        self.ratio = ratio

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        return per_column(np.add, rgb, np.random.uniform(-255, 255, rgb.shape[1]) * self.ratio)


@TRANSFORMS.register_module()
class ChromaticJitter(_Chromatic):
    """With chance `p`, adds Gaussian noise of 255·`std`."""

    def __init__(self, p: float = 0.95, std: float = 0.005) -> None:
        super().__init__(p)
        self.std = std

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        noise = gaussian(rgb.shape)
        noise *= 255 * self.std
        return rgb + noise


@TRANSFORMS.register_module()
class ChromaticAutoContrast(_Chromatic):
    """With chance `p`, blends with the colours stretched to the full range per channel.

    `blend_factor` is the stretched colours' share. None draws a uniform one.
    """

    def __init__(self, p: float = 0.2, blend_factor: float | None = None) -> None:
        super().__init__(p)
        self.blend_factor = None if blend_factor is None else checked_share("blend_factor", blend_factor)

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        low, high = bounds(rgb)
        varies = high > low  # A channel with a single value has no range to stretch.
        blend = varies * (np.random.random() if self.blend_factor is None else self.blend_factor)
        gain = blend * 255 / np.where(varies, high - low, 1)
        return per_column(np.add, per_column(np.multiply, rgb, 1 - blend + gain), -gain * low)


@TRANSFORMS.register_module()
class RandomColorJitter:
    """Changes the brightness, contrast, saturation and hue in a random order, each with chance `p`.

    Args:
        brightness: A number v draws a factor between 1 - v and 1 + v, and a pair is the range itself. So do
            `contrast` and `saturation`.
        hue: The most that the hue turns either way, as a share of the circle up to 0.5, or the range.
    """

    def __init__(
        self,
        brightness: float | Sequence[float] = 0,
        contrast: float | Sequence[float] = 0,
        saturation: float | Sequence[float] = 0,
        hue: float | Sequence[float] = 0,
        p: float = 0.95,
    ) -> None:
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        self.ranges = {name: _jitter_range(name, value, 1, (0, np.inf)) for name, value in factors.items()}
        self.ranges["hue"] = _jitter_range("hue", hue, 0, (-0.5, 0.5))
        self.p = checked_share("p", p)

    def __call__(self, sample: Sample) -> Sample:
        if "color" not in sample:
            return sample
        color = floats(sample["color"])
        rgb = color[:, :3]
        for name in np.random.permutation(list(self.ranges)).tolist():
            low, high = self.ranges[name]
            is_neutral = low == high == (0 if name == "hue" else 1)
            if chance(self.p) and not is_neutral:
                rgb = _edited(rgb, name, np.random.uniform(low, high))
        sample["color"] = np.hstack([rgb, color[:, 3:]])
        return sample


def _jitter_range(
    name: str, value: float | Sequence[float], neutral: float, limits: tuple[float, float]
) -> list[float]:
    if isinstance(value, int | float):
        value = [max(neutral - value, limits[0]), neutral + value]
    low, high = checked_numbers(name, value, (2,), "a number or [low, high]").tolist()
    if not limits[0] <= low <= high <= limits[1]:
        raise ConfigError(f"{name} gives the range {low} to {high}, which must lie within {limits[0]} and {limits[1]}.")
    return [low, high]


def _edited(rgb: np.ndarray, name: str, amount: float) -> np.ndarray:
    if name == "hue":
        return _turn_hue(rgb, amount)
    grey = (rgb * _GREY).sum(axis=1, keepdims=True)
    base = {"brightness": 0, "contrast": grey.mean(), "saturation": grey}[name]
    return (amount * rgb + (1 - amount) * base).clip(0, 255)


def _turn_hue(rgb: np.ndarray, turn: float) -> np.ndarray:
    """In HSV, where the hue is counted in sixths of the circle from red."""
    red, green, blue = rgb.T
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    scaled = np.select(
        [value == red, value == green], [green - blue, blue - red + 2 * chroma], red - green + 4 * chroma
    )
    hue = scaled / np.where(chroma > 0, chroma, 1) + 6 * turn
    sectors = [(hue + start) % 6 for start in (5, 3, 1)]
    return np.stack([value - chroma * np.minimum(sector, 4 - sector).clip(0, 1) for sector in sectors], axis=1)
