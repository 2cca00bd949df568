"""Sends what the host has worked out from a batch's lengths to the device, without waiting for it."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Keeps a function of host lengths out of `torch.compile`, which would compile it again for each batch."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # `disable` imports the whole compiler, so it waits until that is in use.
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, wrapper)


def to_device(values: Tensor | np.ndarray | Sequence[Any], device: torch.device) -> Tensor:
    """Host values as a tensor on `device`."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Arrays of integers as int64 tensors on `device`, in one copy."""
    joined = to_device(np.concatenate([array.ravel() for array in arrays]).astype(np.int64), device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def places_in_segments(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For segments laid end to end, each row's segment and its position within it."""
    sizes = np.array(lengths, dtype=np.int64)
    segments = np.repeat(np.arange(len(sizes)), sizes)
    return segments, np.arange(len(segments)) - (np.cumsum(sizes) - sizes)[segments]


def segment_positions(lengths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """`places_in_segments`, on `device`."""
    segments, positions = upload(device, *places_in_segments(lengths))
    return segments, positions
