"""Bends a cloud with a smooth random field."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import (
    Sample,
    as_tensor,
    bounds,
    chance,
    checked_numbers,
    describe,
    floats,
    gaussian,
)
from pimm.utils.errors import ConfigError

_USUAL = ((0.2, 0.4), (0.8, 1.6))
_MAX_NODES = 2**28  # 3 GiB of noise. Beyond that the cloud is almost surely in other units than the spacing.


@TRANSFORMS.register_module()
class ElasticDistortion:
    """With chance 0.95, adds a smooth random field to `coord` for each (spacing, magnitude) in `distortion_params`.

    The field is Gaussian vectors on a grid of that spacing, box-blurred twice along each axis and interpolated
    trilinearly.
    """

    def __init__(self, distortion_params: Sequence[Sequence[float]] | None = _USUAL) -> None:
        params = _USUAL if distortion_params is None else distortion_params
        form = "a list of [spacing, magnitude], with each spacing above 0"
        self.distortion_params = checked_numbers("distortion_params", params, (None, 2), form).tolist()
        if any(spacing <= 0 for spacing, _ in self.distortion_params):
            raise ConfigError(f"distortion_params={distortion_params!r} must be {form}.")

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample and chance(0.95):
            columns = np.array(floats(sample["coord"]).T, order="C")
            for spacing, magnitude in self.distortion_params:
                low, high = bounds(columns.T)
                nodes = (high - low) // spacing + 3
                if not nodes.prod(dtype=np.float64) <= _MAX_NODES:
                    raise ValueError(
                        f"{describe(sample)} spans {(high - low).tolist()}, too much for a spacing of {spacing}. "
                        "Give distortion_params in the units of coord."
                    )
                field = _blur(gaussian((3, *nodes.astype(int)))) * np.float32(magnitude)
                columns += _interpolate(field, (columns - low[:, None]) / spacing + 1)
            sample["coord"] = np.stack(list(columns), axis=1)
        return sample


def _blur(field: np.ndarray) -> np.ndarray:
    """Two passes of a box of width 3 along each axis of (3, X, Y, Z), with zeros beyond the edges."""
    for axis in (1, 2, 3) * 2:
        source = np.moveaxis(field, axis, 0)
        total = source.copy(order="K")
        total[1:] += source[:-1]
        total[:-1] += source[1:]
        field = np.moveaxis(total, 0, axis)
    return field / 3**6


def _interpolate(field: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The values (3, N) of `field` (3, X, Y, Z) at `places` (3, N), which are in units of nodes."""
    scale = 2 / (np.array(field.shape[1:], dtype=np.float32)[:, None] - 1)
    unit = (places * scale - 1).astype(np.float32, copy=False)
    # grid_sample takes the last axis of its input first.
    volume = as_tensor(field).permute(0, 3, 2, 1)
    grid = torch.from_numpy(unit).T
    return F.grid_sample(volume[None], grid[None, None, None], align_corners=True)[0, :, 0, 0].numpy()
