"""Cuts a collated micro-batch in two, so that what hooks and a random collate have done to it is kept."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pimm.datasets.collate import holds_integers, is_offset_key
from pimm.datasets.loading.batches import MicroBatch


class _UnknownForm(Exception):
    """It cannot be told which part of a value belongs to which sample."""


def halved(batch: MicroBatch, has_default_collate: bool) -> list[MicroBatch] | None:
    """The two halves, or the batch itself if it has one sample. None if its form does not allow a cut.

    A stacked batch has a row for each sample in every value. Clouds are cut at their offsets if they come from the
    default collate. Another collate may have numbered their points through the whole batch.
    """
    if batch.samples < 2:
        return [batch]
    offsets = _offsets(batch.data)
    if offsets and not has_default_collate:
        return None
    rows = len(next(iter(offsets.values()))) if offsets else batch.samples
    if rows < 2:
        return [batch]
    first_rows = (rows + 1) // 2
    first_samples = first_rows * math.ceil(batch.samples / rows)  # `mix_prob` merges two samples into one row.
    cuts = [(batch.samples, first_samples), (rows, first_rows)]
    cuts += [(ends[-1], ends[first_rows - 1]) for ends in offsets.values()]
    if len(set(cuts)) > len(dict(cuts)):  # Two kinds of values have the same length, and are cut at different places.
        return None
    try:
        first, second = _cut(batch.data, dict(cuts))
    except _UnknownForm:
        return None
    for key, ends in offsets.items():
        second[key] = second[key] - ends[first_rows - 1]
    return [
        MicroBatch(first, batch.ids[:first_samples], first_samples),
        MicroBatch(second, batch.ids[first_samples:], batch.samples - first_samples),
    ]


def _offsets(data: Any) -> dict[str, list[int]]:
    if not isinstance(data, Mapping):
        return {}
    tensors = {key: value for key, value in data.items() if isinstance(value, torch.Tensor) and value.ndim == 1}
    return {key: value.tolist() for key, value in tensors.items() if is_offset_key(key) and holds_integers(value)}


def _cut(value: Any, cuts: dict[int, int]) -> tuple[Any, Any]:
    """`cuts` gives, for each length that a value may have, where it is cut."""
    if type(value) is dict:
        first, second = _cut(tuple(value.values()), cuts)
        return dict(zip(value, first, strict=True)), dict(zip(value, second, strict=True))
    if type(value) is tuple:
        halves = [_cut(child, cuts) for child in value]
        return tuple(half[0] for half in halves), tuple(half[1] for half in halves)
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    if value is None or isinstance(value, str | int | float) or (is_array and value.ndim == 0):
        return value, value
    if (is_array or type(value) is list) and len(value) in cuts:
        return value[: cuts[len(value)]], value[cuts[len(value)] :]
    raise _UnknownForm
