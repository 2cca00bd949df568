"""A short checksum of whatever a sample, a batch or an object holds, for comparing two of them."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

_DEPTH = 6


def _is_opaque(value: Any) -> bool:
    return not is_dataclass(value)


def content_digest(value: Any, is_opaque: Callable[[Any], bool] = _is_opaque) -> int:
    """Equal for equal content. An object for which `is_opaque` is true counts by its type alone."""
    return zlib.crc32(repr(_content(value, _DEPTH, is_opaque)).encode("utf-8", "backslashreplace"))


def _content(value: Any, depth: int, is_opaque: Callable[[Any], bool]) -> Any:
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | np.generic):
        return value
    if isinstance(value, torch.Tensor):
        return _tensor_content(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, Image.Image):
        return value.size, zlib.crc32(value.tobytes())
    if depth == 0 or isinstance(value, type):
        return None
    state = _state_of(value, is_opaque)
    if isinstance(state, Mapping):
        return [(str(key), _content(child, depth - 1, is_opaque)) for key, child in state.items()]
    if isinstance(state, list | tuple | deque):
        return [_content(child, depth - 1, is_opaque) for child in state]
    if isinstance(state, set | frozenset):
        return sorted((_content(child, depth - 1, is_opaque) for child in state), key=repr)
    return type(value).__name__


def _tensor_content(tensor: Any) -> tuple[Any, int]:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    dense = local.detach().cpu().to_dense().contiguous()
    return dense.shape, zlib.crc32(dense.reshape(-1).view(torch.uint8).numpy().data)


def _state_of(value: Any, is_opaque: Callable[[Any], bool]) -> Any:
    """What an object holds, as a container."""
    if isinstance(value, torch.Generator):
        return [value.get_state()]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    if isinstance(value, Mapping | list | tuple | deque | set | frozenset) or is_opaque(value):
        return value
    return getattr(value, "__dict__", None)
