"""Joins batches into larger ones."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch

from pimm.datasets.collate import holds_integers, is_cloud, is_offset_key, join_offsets
from pimm.datasets.replay.augment import check_count
from pimm.datasets.replay.storage import private_copy
from pimm.utils.packed import BatchLayout, PackedSeqParams

# In a packed batch these are one row each, (1, T), so they grow longer and not more numerous.
_PACKED_ROWS = ("tokens", "labels", "loss_mask", "position_ids")
_KINDS = {"a tensor": torch.Tensor, "an array": np.ndarray, "a dict": Mapping, "a list": list}
_SINGLE = "a single value"
_ROOT = "the batch"


def concatenate_batches(n: int, data_batches: Sequence[Any]) -> list[Any]:
    """m * `n` batches become m. Output i joins the inputs i, m + i, 2m + i and so on, and shares no storage with them.

    Tensors and arrays are concatenated, lists extended, dicts joined key by key and `offset` keys shifted. Equal
    strings stay one string and None stays None. Other values become a list.
    """
    check_count("n", n)
    if len(data_batches) % n:
        raise ValueError(f"n={n} does not divide the number of batches, {len(data_batches)}.")
    outputs = len(data_batches) // n
    return [join(list(data_batches[first::outputs])) for first in range(outputs)]


def join(batches: list[Any]) -> Any:
    """One batch from several."""
    first = batches[0]
    if isinstance(first, list) and first and isinstance(first[0], torch.Tensor):  # torch collates tuples into these.
        return list(_join([tuple(batch) for batch in batches], _ROOT))
    return _join(batches, _ROOT)


def _kind(value: object) -> str:
    return next((name for name, kind in _KINDS.items() if isinstance(value, kind)), _SINGLE)


def _join(values: list[Any], path: str, axis: int = 0, in_cloud: bool = False) -> Any:
    """`path` names the values in errors. Arrays are joined along `axis`."""
    first = values[0]
    kinds = {_kind(value) for value in values}
    if len(kinds) > 1:
        raise ValueError(f"Cannot join {path}: it is {' in some batches and '.join(sorted(kinds))} in others.")
    if isinstance(first, torch.Tensor | np.ndarray):
        return _join_arrays(values, path, axis)
    if isinstance(first, Mapping):
        return _join_dicts(values, path, in_cloud or is_cloud(first))
    if isinstance(first, list):
        return private_copy(list(chain.from_iterable(values)))
    if isinstance(first, tuple) and any(_kind(item) != _SINGLE for item in first):
        return _join_tuples(values, path)
    if isinstance(first, PackedSeqParams):
        return PackedSeqParams.from_lengths(_chained(values, "seqlens"), _chained(values, "seqlens_padded"))
    if isinstance(first, BatchLayout):
        return _join_layouts(values)
    if all(isinstance(value, str | None) and value == first for value in values):
        return first
    return deepcopy(values)


def _join_tuples(values: list[Any], path: str) -> tuple[Any, ...]:
    lengths = {len(value) for value in values}
    if len(lengths) > 1:
        raise ValueError(f"Cannot join {path}: the tuples have lengths {sorted(lengths)}.")
    columns = enumerate(zip(*values, strict=True))
    items = [_join(_as_lists(column), f"{path}[{index}]") for index, column in columns]
    is_named = hasattr(values[0], "_fields")
    return type(values[0])(*items) if is_named else tuple(items)


def _as_lists(column: tuple[Any, ...]) -> list[Any]:
    """Inside a tuple, torch's collate leaves a column of strings as a tuple."""
    return [list(value) if type(value) is tuple and all(type(v) is str for v in value) else value for value in column]


def _join_dicts(values: list[Any], path: str, in_cloud: bool) -> dict[Any, Any]:
    first = values[0]
    for value in values:
        if odd := value.keys() ^ first.keys():
            raise ValueError(f"Cannot join {path}: only some batches have {', '.join(sorted(map(repr, odd)))}.")
    is_packed = isinstance(first.get("packed_seq_params"), PackedSeqParams)
    joined = {}
    for key in first:
        column = [value[key] for value in values]
        if in_cloud and is_offset_key(key) and all(np.ndim(part) == 1 and holds_integers(part) for part in column):
            joined[key] = _like(join_offsets(column), column[0])
        else:
            inner = repr(key) if path == _ROOT else f"{path}[{key!r}]"
            axis = 1 if is_packed and key in _PACKED_ROWS else 0
            joined[key] = _join(column, inner, axis, in_cloud)
    return joined


def _like(ends: torch.Tensor, example: object) -> torch.Tensor | np.ndarray | list[int]:
    """`ends` in the type and the dtype of `example`."""
    if isinstance(example, torch.Tensor):
        return ends.to(example)
    return ends.numpy().astype(example.dtype) if isinstance(example, np.ndarray) else ends.tolist()


def _join_arrays(values: list[Any], path: str, axis: int) -> Any:
    values = [value for value in values if 0 not in value.shape[:1]] or values[:1]  # As in a batch without images.
    if len({(value.ndim, *value.shape[:axis], *value.shape[axis + 1 :]) for value in values}) > 1:
        shapes = sorted({tuple(value.shape) for value in values})
        raise ValueError(f"Cannot join {path}: the shapes {shapes} differ beyond dimension {axis}.")
    if isinstance(values[0], torch.Tensor) and len(dtypes := {str(value.dtype) for value in values}) > 1:
        raise ValueError(f"Cannot join {path}: the dtypes {sorted(dtypes)} differ.")
    if isinstance(values[0], np.ndarray):
        return np.concatenate(values, axis) if values[0].ndim else np.stack(values)
    return torch.cat(values, axis) if values[0].ndim else torch.stack(values)


def _chained(values: list[Any], name: str) -> tuple[int, ...]:
    return tuple(chain.from_iterable(getattr(value, name) for value in values))


def _join_layouts(layouts: list[BatchLayout]) -> BatchLayout:
    if any(layout.gen_lengths for layout in layouts):
        raise ValueError("Two-stream batches hold indices into themselves, and cannot be joined. Set concat_size=1.")
    images = [layout.image_positions for layout in layouts]
    return BatchLayout(
        _chained(layouts, "lengths"),
        sum(layout.positions for layout in layouts),
        sum(layout.packs for layout in layouts),
        layouts[0].capacity,
        image_positions=None if None in images else sum(filter(None, images)),
    )
