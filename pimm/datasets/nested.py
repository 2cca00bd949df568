"""Walks the containers of a batch: dicts, lists, tuples and dataclasses."""

import dataclasses
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import torch


def map_leaves(batch: Any, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """New containers of the same types, holding `function(value)` for all else. `is_leaf` keeps one shut."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped: Any = copy(batch) if hasattr(batch, "__setitem__") else {}
        for key, value in batch.items():
            mapped[key] = map_leaves(value, function, is_leaf)
        return mapped
    if is_leaf is not None and is_leaf(batch):
        return function(batch)
    if isinstance(batch, list | tuple):
        items = [map_leaves(value, function, is_leaf) for value in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        mapped = copy(batch)
        for field in dataclasses.fields(batch):
            if hasattr(batch, field.name):
                object.__setattr__(mapped, field.name, map_leaves(getattr(batch, field.name), function, is_leaf))
        return mapped
    return function(batch)
