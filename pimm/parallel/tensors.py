"""Treats whole tensors and sharded ones (DTensors) alike."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pimm.utils import comm, torch_compat


def is_sharded_tensor(value: Any) -> bool:
    """Whether `value` is a DTensor, without importing the module that defines it."""
    return isinstance(value, Tensor) and hasattr(value, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(value: Any) -> Any:
    """All ranks' parts, joined. For a sharded tensor, all ranks call this together."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def shard_like(saved: Any, live: Any) -> Any:
    """`saved`, with each whole tensor cut as its counterpart in `live` is. All ranks call this together."""
    if is_sharded_tensor(live) and isinstance(saved, Tensor) and not is_sharded_tensor(saved):
        if saved.shape == live.shape:
            return torch_compat.cut_like(saved, live)
    elif isinstance(saved, dict) and isinstance(live, dict):
        for key in (key for key in live if key in saved):
            saved[key] = shard_like(saved[key], live[key])
    elif isinstance(saved, list) and isinstance(live, list) and len(saved) == len(live):
        return [shard_like(*pair) for pair in zip(saved, live, strict=True)]
    return saved


def first_difference(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the first tensor whose bits are not the same on all ranks. All ranks call this together."""
    if not tensors:
        return None
    # Integer sums wrap around, so they come out the same in any order and on any hardware.
    words = {1: torch.int8, 2: torch.int16}
    bits = (t.detach().reshape(-1).view(words.get(t.element_size(), torch.int32)) for t in tensors.values())
    sums = torch.stack([own.sum(dtype=own.dtype).long() for own in bits]).cpu()
    highest, negated_lowest = comm.all_reduce(torch.stack([sums, -sums]), "max")
    differs = (highest != -negated_lowest).tolist()
    return next((name for name, flag in zip(tensors, differs, strict=True) if flag), None)
