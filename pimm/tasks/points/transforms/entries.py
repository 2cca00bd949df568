"""Transforms that convert, copy, set and pick a sample's entries."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import Sample, describe, move
from pimm.utils.errors import ConfigError

_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
#: Beyond this many metres, float32 rounds to steps of 8 mm or more.
_FARTHEST_IN_FLOAT32 = 2**16


@TRANSFORMS.register_module()
class ToTensor:
    """Turns arrays into int64, float32 or bool tensors, and numbers into tensors of shape (1,).

    float32 cannot hold map coordinates, so those are first moved near the origin. `coord_shift` says by how much.
    """

    def __call__(self, data: Any) -> Any:
        if isinstance(data, int | float | np.number | np.bool_):
            data = np.array([data])
        if isinstance(data, np.ndarray) and data.dtype.kind in _DTYPES:
            # Always a copy: a model that edits its batch must not reach the dataset's own arrays.
            return torch.from_numpy(np.array(data, dtype=_DTYPES[data.dtype.kind], order="C"))
        if isinstance(data, Mapping):
            sample = _near_origin(data)
            tensors = {key: self(sample[key]) for key in sample}
            if sample is not data:
                tensors["coord_shift"] = torch.from_numpy(sample["coord_shift"])
            return tensors
        if isinstance(data, list | tuple):
            return [self(item) for item in data]
        return data


@TRANSFORMS.register_module()
class Collect:
    """Keeps `keys`, adds `offset` from the length of `coord`, and joins each `<x>_keys` into `<x>` on dimension 1."""

    def __init__(
        self, keys: str | Sequence[str], offset_keys_dict: Mapping[str, str] | None = None, **joined: Any
    ) -> None:
        for name, parts in joined.items():
            if not name.endswith("_keys") or not parts:
                raise ConfigError(f"{name}={parts!r} must be like feat_keys=('coord', 'color'), which makes 'feat'.")
        self.keys = _names(keys)
        self.offset_keys = {"offset": "coord"} if offset_keys_dict is None else dict(offset_keys_dict)
        self.joined = {name.removesuffix("_keys"): _names(parts) for name, parts in joined.items()}

    def __call__(self, sample: Sample) -> Sample:
        sample = _near_origin(sample)
        result = {key: _entry(sample, key) for key in self.keys}
        for name, key in self.offset_keys.items():
            result[name] = torch.tensor([len(_entry(sample, key))])
        for name, keys in self.joined.items():
            parts = [torch.as_tensor(_entry(sample, key)).float() for key in keys]
            result[name] = torch.cat([part[:, None] if part.ndim == 1 else part for part in parts], dim=1)
        return result


@TRANSFORMS.register_module()
class Copy:
    """Copies entries under new names: by default `coord` to `origin_coord` and `segment` to `origin_segment`."""

    def __init__(self, keys_dict: Mapping[str, str] | None = None) -> None:
        default = {"coord": "origin_coord", "segment": "origin_segment"}
        self.keys_dict = default if keys_dict is None else dict(keys_dict)

    def __call__(self, sample: Sample) -> Sample:
        for source, target in self.keys_dict.items():
            if source in sample:
                sample[target] = copy.deepcopy(sample[source])
        return sample


@TRANSFORMS.register_module()
class Update:
    """Sets entries to fixed values."""

    def __init__(self, keys_dict: Mapping[str, Any] | None = None) -> None:
        self.keys_dict = dict(keys_dict or {})

    def __call__(self, sample: Sample) -> Sample:
        sample.update(copy.deepcopy(self.keys_dict))
        return sample


def _near_origin(sample: Any) -> Any:
    """The sample itself or, if its float64 `coord` lies far away, a copy that is moved by whole units."""
    coord = sample.get("coord")
    if not (isinstance(coord, np.ndarray) and coord.dtype == np.float64 and coord.ndim == 2 and len(coord)):
        return sample
    middle = np.median(coord[:: len(coord) // 1000 + 1], axis=0)
    shift = np.where(np.abs(middle) > _FARTHEST_IN_FLOAT32, middle.round(), 0)
    if not shift.any():
        return sample
    moved = move(dict(sample), lambda points: points - shift)
    moved["coord_shift"] = shift[None]
    return moved


def _names(keys: str | Sequence[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _entry(sample: Sample, key: str) -> Any:
    if key not in sample:
        held = ", ".join(name for name in sample if not name.endswith("_keys"))
        raise ValueError(f"{describe(sample)} has no {key!r}, which Collect asks for. It has: {held}.")
    return sample[key]
