"""Transforms that convert, copy, set and pick a sample's entries."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import Sample, as_names, describe, far_origin, move
from pimm.utils.errors import ConfigError

_DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}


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
    """Keeps `keys`, adds `offset` from the length of `coord`, and joins each `<x>_keys` into `<x>` on dimension 1.

    `offset_keys_dict` names other offsets, each with the entry whose length it holds.
    """

    def __init__(
        self, keys: str | Sequence[str], offset_keys_dict: Mapping[str, str] | None = None, **joined: Any
    ) -> None:
        for name, parts in joined.items():
            if not name.endswith("_keys") or not parts:
                raise ConfigError(f"{name}={parts!r} must be like feat_keys=('coord', 'color'), which makes 'feat'.")
        self.keys = as_names(keys)
        self.offset_keys = {"offset": "coord"} if offset_keys_dict is None else dict(offset_keys_dict)
        self.joined = {name.removesuffix("_keys"): as_names(parts) for name, parts in joined.items()}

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
    """Copies each key of `keys_dict` under its value: by default `coord` and `segment`, under `origin_<key>`."""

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
    """Sets the entries of `keys_dict` to its fixed values."""

    def __init__(self, keys_dict: Mapping[str, Any] | None = None) -> None:
        self.keys_dict = dict(keys_dict or {})

    def __call__(self, sample: Sample) -> Sample:
        sample.update(copy.deepcopy(self.keys_dict))
        return sample


def _near_origin(sample: Any) -> Any:
    """The sample itself or, if its float64 `coord` lies far away, a copy that is moved by whole units."""
    shift = far_origin(sample.get("coord"))
    if shift is None:
        return sample
    moved = move(dict(sample), lambda points: points - shift)
    moved["coord_shift"] = shift[None]
    return moved


def _entry(sample: Sample, key: str) -> Any:
    if key not in sample:
        held = ", ".join(name for name in sample if not name.endswith("_keys"))
        raise ValueError(f"{describe(sample)} has no {key!r}, which Collect asks for. It has: {held}.")
    return sample[key]
