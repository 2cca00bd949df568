"""What the point-cloud transforms share.

NumPy is slow along the long axis of an (N, 3) array, since its inner loop then has three elements. The helpers here
work column by column instead.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pimm.utils.errors import ConfigError

Sample = dict[str, Any]

POINT_KEYS = ("coord", "color", "normal", "superpoint", "strength", "segment", "instance")
#: Beyond this many metres, float32 rounds to steps of 8 mm or more.
_FARTHEST_IN_FLOAT32 = 2**16


def point_keys(sample: Sample) -> Sequence[str]:
    """The keys that hold one row per point, if present."""
    return sample.get("index_valid_keys", POINT_KEYS)


def set_per_point(sample: Sample, key: str, values: np.ndarray) -> None:
    """Add an entry that later selections of points keep in step with `coord`."""
    sample[key] = values
    if key not in point_keys(sample):
        sample["index_valid_keys"] = [*point_keys(sample), key]


def select_points(sample: Sample, rows: np.ndarray) -> Sample:
    """A new sample with these rows (integers) of every key in `index_valid_keys`. Other entries are shared.

    An `inverse` follows its points to their new rows, and becomes -1 for those that were dropped.
    `sampled_index` lists the new rows of those of its points that are left.
    """
    selected = dict(sample)
    size = len(sample["coord"])
    for key in point_keys(sample):
        if key in sample:
            values = sample[key]
            if len(values) != size:
                raise ValueError(f"{describe(sample)} has {size} points, but {len(values)} rows of {key!r}.")
            selected[key] = values.take(rows, axis=0) if isinstance(values, np.ndarray) else values[rows]
    if "inverse" in sample and np.ndim(sample["inverse"]) == 1 and "inverse" not in point_keys(sample):
        places = np.full(size + 1, -1)  # The spare last place keeps -1 as it is.
        places[:size][rows] = np.arange(len(rows))
        selected["inverse"] = places[sample["inverse"]]
    if "sampled_index" in sample:
        selected["sampled_index"] = np.flatnonzero(np.isin(rows, sample["sampled_index"]))
    return selected


def with_sampled(sample: Sample, rows: np.ndarray) -> np.ndarray:
    """`rows`, and then those of the sample's `sampled_index`, its few labelled points, that are not among them."""
    if "sampled_index" not in sample:
        return rows
    return np.concatenate([rows, np.setdiff1d(np.asarray(sample["sampled_index"], dtype=np.int64), rows)])


def move(sample: Sample, motion: Callable[[np.ndarray], np.ndarray]) -> Sample:
    """Apply `motion` to `coord` and to the sample's `position_keys`. In those, (-1, -1, -1) means none, and stays."""
    sample["coord"] = motion(sample["coord"])
    for key in sample.get("position_keys", ()):
        sample[key] = np.where((sample[key] == -1).all(axis=1, keepdims=True), sample[key], motion(sample[key]))
    return sample


def far_origin(coord: object) -> np.ndarray | None:
    """A whole-numbered point in the middle of float64 coordinates that float32 could not hold. Otherwise None."""
    if not (isinstance(coord, np.ndarray) and coord.dtype == np.float64 and coord.ndim == 2 and len(coord)):
        return None
    middle = np.median(coord[:: len(coord) // 1000 + 1], axis=0)
    origin = np.where(np.abs(middle) > _FARTHEST_IN_FLOAT32, middle.round(), 0)
    return origin if origin.any() else None


def checked_inverse(inverse: torch.Tensor, source: str) -> torch.Tensor:
    """`inverse`, if it reaches a kept point from every original one."""
    if (inverse < 0).any():
        raise ConfigError(
            f"{source}: a transform drops points after the GridSample that made 'inverse', so some labels have no "
            "prediction. Remove it, or move it before Copy."
        )
    return inverse


def describe(sample: Sample) -> str:
    """The subject of an error about `sample`."""
    return f"Sample {sample['name']!r}" if "name" in sample else "The sample"


def floats(values: Any) -> np.ndarray:
    """`values` in their own floating type, or in float32 if they are integers."""
    values = np.asarray(values)
    return values if values.dtype.kind == "f" else values.astype(np.float32)


def bounds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and the maximum of each column."""
    columns = np.ascontiguousarray(values.T)
    return columns.min(axis=1), columns.max(axis=1)


def per_column(operation: np.ufunc, values: np.ndarray, operands: Any) -> np.ndarray:
    """`operation(values, operands)` with one operand per column, in the floating type of `values`."""
    values = floats(values)
    result = np.empty_like(values)
    for column, operand in enumerate(np.broadcast_to(np.asarray(operands, values.dtype), values.shape[1:])):
        operation(values[:, column], operand, out=result[:, column])
    return result


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """`values` as a tensor, copied only where torch cannot share their memory."""
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


def chance(p: float) -> bool:
    return np.random.random() < p


def gaussian(shape: Sequence[int]) -> np.ndarray:
    """Standard normal float32 values that follow NumPy's global seed. torch draws them several times faster."""
    generator = torch.Generator().manual_seed(int(np.random.randint(2**32, dtype=np.int64)))
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float32).numpy()


def checked_share(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ConfigError(f"{name}={value!r} must lie between 0 and 1.")
    return value


def checked_numbers(name: str, value: Any, shape: tuple[int | None, ...], form: str) -> np.ndarray:
    """`value` as a float64 array of `shape`, in which None is any length but 0. `form` describes it in the error."""
    array = np.array(value, dtype=object)
    fits = array.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, array.shape, strict=True))
    if not (fits and array.size and all(isinstance(item, numbers.Real) for item in array.flat)):
        raise ConfigError(f"{name}={value!r} must be {form}.")
    return array.astype(np.float64)


def checked_axes(axes: Sequence[str]) -> list[int]:
    if not set(axes) <= set("xyz"):
        raise ConfigError(f"axes={axes!r} must be among 'x', 'y' and 'z'.")
    return ["xyz".index(axis) for axis in axes]


def as_names(keys: str | Sequence[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)
