"""Walks the containers of a batch: dicts, lists, tuples and dataclasses."""

import dataclasses
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import torch


def map_leaves(
    batch: Any, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None, share: bool = False
) -> Any:
    """New containers of the same types, holding `function(value)` for all else.

    `is_leaf` keeps a container shut. With `share`, a container in which nothing changed is returned itself.
    """
    if isinstance(batch, torch.Tensor):
        return function(batch)
    children: Any
    if isinstance(batch, dict | Mapping):
        children = batch.items()
    elif is_leaf is not None and is_leaf(batch):
        return function(batch)
    elif isinstance(batch, list | tuple):
        children = enumerate(batch)
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = (field.name for field in dataclasses.fields(batch))
        children = ((name, getattr(batch, name)) for name in names if hasattr(batch, name))
    else:
        return function(batch)
    mapped = {}
    is_same = share
    for key, value in children:
        mapped[key] = new = map_leaves(value, function, is_leaf, share)
        is_same = is_same and new is value
    return batch if is_same else _rebuilt(batch, mapped)


def _rebuilt(container: Any, children: dict[Any, Any]) -> Any:
    if isinstance(container, list | tuple):
        return getattr(type(container), "_make", type(container))(children.values())
    if isinstance(container, Mapping) and not hasattr(container, "__setitem__"):
        return children
    rebuilt: Any = copy(container)
    for key, value in children.items():
        if isinstance(container, Mapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # Also reaches a frozen dataclass.
    return rebuilt


def cast_floats(batch: Any, dtype: torch.dtype) -> Any:
    """`batch` with its floating tensors in `dtype`. Integer and bool tensors stay as they are."""

    def cast(leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf

    return map_leaves(batch, cast, share=True)
