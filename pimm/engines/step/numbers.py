"""Arithmetic on a step's numbers, which stay on the device as tensors where the step reads nothing from it."""

import torch
from torch import Tensor

Number = float | Tensor


def times(value: Number, count: Number) -> Number:
    """value * count, and 0 for a count of 0 even if the value is NaN."""
    if isinstance(value, Tensor):
        value = value.detach().reshape(()).float()
    if isinstance(count, Tensor):
        return torch.where(count > 0, value * count, 0)
    return value * count if count else 0.0


def over(total: Number, count: Number) -> Number:
    """total / count, and `total` itself for a count of 0."""
    if isinstance(count, Tensor):
        return total / torch.where(count > 0, count, 1)
    return total / (count or 1)


def is_known_zero(count: Number) -> bool:
    """Whether the host knows the count to be 0, without reading the device."""
    return not isinstance(count, Tensor) and not count
