"""Transforms of `color`, which runs from 0 to 255. The random ones leave channels after the third alone."""

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import Sample, bounds, chance, checked_share, floats, gaussian, per_column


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
    """Adds one uniform offset per channel, within ±255·`ratio`."""

    def __init__(self, p: float = 0.95, ratio: float = 0.05) -> None:
        super().__init__(p)
        self.ratio = ratio

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        return per_column(np.add, rgb, np.random.uniform(-255, 255, rgb.shape[1]) * self.ratio)


@TRANSFORMS.register_module()
class ChromaticJitter(_Chromatic):
    """Adds Gaussian noise of 255·`std`."""

    def __init__(self, p: float = 0.95, std: float = 0.005) -> None:
        super().__init__(p)
        self.std = std

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        noise = gaussian(rgb.shape)
        noise *= 255 * self.std
        return rgb + noise


@TRANSFORMS.register_module()
class ChromaticAutoContrast(_Chromatic):
    """Blends with the colours stretched to the full range per channel. `blend_factor=None` draws a uniform one."""

    def __init__(self, p: float = 0.2, blend_factor: float | None = None) -> None:
        super().__init__(p)
        self.blend_factor = None if blend_factor is None else checked_share("blend_factor", blend_factor)

    def _change(self, rgb: np.ndarray) -> np.ndarray:
        low, high = bounds(rgb)
        varies = high > low  # A channel with a single value has no range to stretch.
        blend = varies * (np.random.random() if self.blend_factor is None else self.blend_factor)
        gain = blend * 255 / np.where(varies, high - low, 1)
        return per_column(np.add, per_column(np.multiply, rgb, 1 - blend + gain), -gain * low)
