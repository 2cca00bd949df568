"""Joins samples into a batch: by concatenation if they have an `offset`, else by stacking."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from pimm.datasets.builder import COLLATES

Collate = Callable[[list[Any]], Any]


def is_offset_key(key: object) -> bool:
    """Whether `key` names cumulative ends, such as [120, 200, 500] for sizes 120, 80 and 300."""
    return isinstance(key, str) and "offset" in key


def is_cloud(sample: object) -> bool:
    """Whether it has an `offset` or, as views of a cloud do, a pair such as `global_coord` and `global_offset`."""
    if not isinstance(sample, Mapping):
        return False
    return "offset" in sample or any(is_offset_key(key) and key.replace("offset", "coord") in sample for key in sample)


def natural_length(sample: object) -> int | None:
    """The points of a cloud, or the tokens of a dict of them. None for anything else."""
    if not isinstance(sample, Mapping):
        return None
    if "offset" in sample:
        return int(np.ravel(np.asarray(sample["offset"]))[-1])
    return next((len(sample[key]) for key in ("tokens", "input_ids", "coord") if key in sample), None)


def join_offsets(offsets: Sequence[Any]) -> torch.Tensor:
    """The cumulative ends of several parts laid one after another."""
    ends: list[int] = []
    for offset in offsets:
        start = ends[-1] if ends else 0
        part = offset.tolist() if isinstance(offset, torch.Tensor | np.ndarray | np.generic) else offset
        if not isinstance(part, list | tuple):
            part = [part]
        ends += [start + end for end in part]
    return torch.tensor(ends, dtype=torch.int64)


def collate_fn(samples: Sequence[Any]) -> Any:
    """The default collate. Strings and other objects become lists, and dicts are joined key by key."""
    return _join(samples, is_cloud(samples[0]), "")


def _join(values: Sequence[Any], concatenate: bool, path: str) -> Any:
    first = values[0]
    if isinstance(first, torch.Tensor):
        if concatenate and first.ndim == 3 and path.endswith("correspondence."):
            values = _pad_images(values)
        return _join_tensors(values, concatenate, path)
    if isinstance(first, Mapping):
        return {key: _join_column(key, column, concatenate, path) for key, column in _columns(values, path).items()}
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc":
        return _join_tensors([torch.from_numpy(np.array(value, order="C")) for value in values], concatenate, path)
    if isinstance(first, numbers.Number):
        return torch.tensor(values)
    if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
        return tuple(_join(column, concatenate, path) for column in zip(*values, strict=True))
    return list(values)


def _join_column(key: object, values: Sequence[Any], concatenate: bool, path: str) -> Any:
    if concatenate and is_offset_key(key) and holds_integers(values[0]):
        return join_offsets(values)
    return _join(values, concatenate, f"{path}{key}.")


def _pad_images(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each point's pixel in each image of its cloud, (N, images, 2), padded with -1 to the most images of any."""
    most = max(value.shape[1] for value in values)
    return [torch.nn.functional.pad(value, (0, 0, 0, most - value.shape[1]), value=-1) for value in values]


def _columns(samples: Sequence[Mapping[Any, Any]], path: str) -> dict[Any, list[Any]]:
    keys = samples[0].keys()
    try:
        if sum(map(len, samples)) == len(keys) * len(samples):
            return {key: [sample[key] for sample in samples] for key in keys}
    except KeyError:
        pass
    odd = sorted({f"{path}{key}" for sample in samples for key in sample.keys() ^ keys})
    raise ValueError(f"Cannot collate: only some samples have {', '.join(odd)}.")


def holds_integers(value: Any) -> bool:
    """Tells cumulative ends from, say, the per-point vectors of an `offset_target`."""
    if isinstance(value, torch.Tensor):
        return value.ndim <= 1 and not value.is_floating_point()
    return np.ndim(value) <= 1 and np.asarray(value).dtype.kind in "iu"


def _join_tensors(values: Sequence[torch.Tensor], concatenate: bool, path: str) -> torch.Tensor:
    try:
        return torch.cat(list(values)) if concatenate and values[0].ndim else torch.stack(list(values))
    except (RuntimeError, TypeError) as error:
        shapes = sorted({tuple(np.shape(value)) for value in values})[:4]
        remedy = "" if concatenate else " Give samples of varying size an 'offset' key, or set data.collate."
        raise ValueError(f"Cannot collate {path[:-1]!r}: the samples have shapes {shapes}.{remedy}") from error


def build_collate(cfg: Any, dataset: Any) -> Collate:
    """`data.collate` if given, else the dataset's own `collate_fn`, else the default.

    `cfg` is a function, a name, or `dict(type=..., ...)`. A class is built with the arguments; a function gets them
    after the list of samples.
    """
    if cfg is None:
        return getattr(dataset, "collate_fn", None) or collate_fn
    if not isinstance(cfg, Mapping):
        cfg = {"type": cfg}
    target = COLLATES.resolve(cfg.get("type"))
    if isinstance(target, type):
        return COLLATES.build(cfg, where="data.collate")
    arguments = {key: cfg[key] for key in cfg if key != "type"}
    return partial(target, **arguments) if arguments else target  # An object keeps the methods that packing asks for.
