"""Thins a cloud to one point per voxel.

Each point's voxel and row number are packed into one integer, so that a single plain sort groups the points. That is
several times faster than hashing, `argsort` and `unique`, and two voxels can never collide.
"""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import (
    Sample,
    as_names,
    checked_numbers,
    describe,
    point_keys,
    select_points,
    set_per_point,
    with_sampled,
)
from pimm.utils.errors import ConfigError


@TRANSFORMS.register_module()
class GridSample:
    """Keeps one random point per voxel, or with `mode="test"` returns fragments that together cover every point.

    Args:
        grid_size: A voxel's side, or one per axis.
        hash_type: "fnv" or "ravel". Both tell voxels apart in the same, exact way.
        mode: "train" also keeps the points of `sampled_index`. With "test", fragment i takes point i mod count of
            each voxel, and lists its points in `index`.
        return_inverse: Adds `inverse`, each original point's kept one.
        return_grid_coord: Adds `grid_coord`, the kept points' voxels, from 0.
        return_min_coord: Adds `min_coord`, the grid's origin.
        return_displacement: Adds `displacement`, the place within the voxel from -0.5 to 0.5.
        project_displacement: Projects that on the normal.
        keys: Further entries that have one row per point, as older Pointcept configs name them.
        sum_keys: Entries that are summed over each voxel, such as an energy.
    """

    def __init__(
        self,
        grid_size: float | Sequence[float] = 0.05,
        hash_type: str = "fnv",
        mode: str = "train",
        return_inverse: bool = False,
        return_grid_coord: bool = False,
        return_min_coord: bool = False,
        return_displacement: bool = False,
        project_displacement: bool = False,
        keys: Sequence[str] = (),
        sum_keys: str | Sequence[str] = (),
    ) -> None:
        form = "a number above 0, or one per axis"
        shape = () if isinstance(grid_size, numbers.Real) else (None,)
        self.grid_size = checked_numbers("grid_size", grid_size, shape, form).reshape(-1, 1)
        if not (self.grid_size > 0).all():
            raise ConfigError(f"grid_size={grid_size!r} must be {form}.")
        if hash_type not in ("fnv", "ravel"):
            raise ConfigError(f"hash_type={hash_type!r} must be 'fnv' or 'ravel'.")
        if mode not in ("train", "test"):
            raise ConfigError(f"mode={mode!r} must be 'train' or 'test'.")
        if project_displacement and not return_displacement:
            raise ConfigError("project_displacement=True needs return_displacement=True.")
        self.mode = mode
        self.keys = keys
        self.sum_keys = as_names(sum_keys)
        self.return_inverse = return_inverse
        self.return_grid_coord = return_grid_coord
        self.return_min_coord = return_min_coord
        self.return_displacement = return_displacement
        self.project_displacement = project_displacement

    def __call__(self, sample: Sample) -> Sample | list[Sample]:
        if "coord" not in sample:
            return sample
        sample = dict(sample)
        for key in self.keys:
            if key in sample:
                set_per_point(sample, key, sample[key])
        voxels, origin = self._voxels(sample)
        order, starts = _group(voxels)
        counts = np.diff(starts, append=len(order))
        for key in self.sum_keys:
            if key not in sample:
                raise ValueError(f"{describe(sample)} has no {key!r}, which GridSample's sum_keys name.")
            sums = np.empty_like(sample[key])
            sums[order] = np.repeat(np.add.reduceat(sample[key][order], starts), counts, axis=0)
            set_per_point(sample, key, sums)
        shared = {"min_coord": (origin * self.grid_size).T} if self.return_min_coord else {}
        if self.return_inverse:
            shared["inverse"] = np.empty(len(order), dtype=np.int64)
            shared["inverse"][order] = np.repeat(np.arange(len(starts)), counts)
        if self.mode == "train":
            picks = (np.random.random(len(starts)) * counts).astype(np.int64)
            return self._keep(sample, voxels, with_sampled(sample, order.take(starts + picks))) | shared
        if "index" not in sample or "index" not in point_keys(sample):
            set_per_point(sample, "index", np.arange(len(order)))
        return [self._keep(sample, voxels, order.take(starts + turn % counts)) | shared for turn in range(counts.max())]

    def _voxels(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The points' voxels (axes, N), counted from 0, and the voxel (axes, 1) that became 0."""
        if not len(sample["coord"]):
            raise ValueError(f"{describe(sample)} has no points.")
        cells = np.array(np.asarray(sample["coord"]).T, dtype=np.float64, order="C")
        cells /= self.grid_size
        np.floor(cells, out=cells)
        origin = cells.min(axis=1, keepdims=True)
        if not np.isfinite(origin).all() or not (cells.max(axis=1, keepdims=True) - origin < 2**62).all():
            raise ValueError(f"{describe(sample)} has a coordinate that is NaN, infinite or too large for the grid.")
        cells -= origin
        return cells.astype(np.int64), origin

    def _keep(self, sample: Sample, voxels: np.ndarray, rows: np.ndarray) -> Sample:
        kept = select_points(sample, rows)
        if self.return_grid_coord:
            set_per_point(kept, "grid_coord", np.stack([axis.take(rows) for axis in voxels], axis=1))
        if self.return_displacement:
            scaled = np.asarray(sample["coord"]).take(rows, axis=0) / self.grid_size.T
            displacement = scaled - np.floor(scaled) - 0.5
            if self.project_displacement:
                if "normal" not in kept:
                    raise ValueError(f"{describe(sample)} has no 'normal', which project_displacement needs.")
                displacement = (displacement * kept["normal"]).sum(axis=1, keepdims=True)
            set_per_point(kept, "displacement", displacement.astype(np.float32))
        return kept


def _group(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by voxel and then by row, and where each voxel's run starts among them."""
    size = voxels.shape[1]
    extents = (voxels.max(axis=1) + 1).tolist()
    row_bits = size.bit_length()
    is_start = np.ones(size, dtype=bool)
    if math.prod(extents) << row_bits < 2**63:
        packed = voxels[0].copy()
        for axis, extent in zip(voxels[1:], extents[1:], strict=True):
            packed *= extent
            packed += axis
        packed <<= row_bits
        packed |= np.arange(size)
        packed.sort()
        order = packed & ((1 << row_bits) - 1)
        packed >>= row_bits
        np.not_equal(packed[1:], packed[:-1], out=is_start[1:])
    else:
        order = np.lexsort(voxels[::-1])
        is_start[1:] = np.diff(voxels[:, order], axis=1).any(axis=0)
    return order, np.flatnonzero(is_start)
