"""What hooks need to run a model outside the training step."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pimm.utils.errors import ConfigError


def wants_ema(trainer: Any, is_ema: bool | None) -> bool:
    """Settles a hook's `is_ema`. None means the average if there is one."""
    if is_ema and trainer.ema is None:
        raise ConfigError("is_ema=True, but no hook keeps an average. Add dict(type='ModelEMA') to hooks.")
    return trainer.ema is not None if is_ema is None else is_ema


def model_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the first floating parameter that trains, else of the first of all."""
    floating = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    first = next(floating, None)
    if first is None:
        return torch.float32
    return (first if first.requires_grad else next((p for p in floating if p.requires_grad), first)).dtype


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    """`data` with its floating tensors in `dtype`. Integer, uint8 and bool tensors stay as they are."""
    if isinstance(data, torch.Tensor):
        return data.to(dtype) if data.dtype is not dtype and data.is_floating_point() else data
    if type(data) is dict:
        return {key: cast_floats(value, dtype) for key, value in data.items()}
    if isinstance(data, Mapping):
        return _with_changes(data, {key: data[key] for key in data}, dtype)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return _with_changes(data, {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}, dtype)
    if isinstance(data, list | tuple):
        items = [cast_floats(item, dtype) for item in data]
        if any(new is not old for new, old in zip(items, data, strict=True)):
            return getattr(type(data), "_make", type(data))(items)
    return data


def _with_changes(holder: Any, entries: dict[Any, Any], dtype: torch.dtype) -> Any:
    changes = {key: new for key, old in entries.items() if (new := cast_floats(old, dtype)) is not old}
    if not changes:
        return holder
    holder = copy.copy(holder)
    for key, value in changes.items():
        if isinstance(holder, Mapping):
            holder[key] = value  # type: ignore[index]
        else:
            object.__setattr__(holder, key, value)  # Also reaches a frozen dataclass.
    return holder


@contextmanager
def gathering_in(model: nn.Module, methods: Sequence[str]) -> Iterator[None]:
    """Within the block, these methods of a model sharded by FSDP2 gather its parameters as `forward` does."""
    added = [name for name in methods if hasattr(model, "unshard") and hasattr(model, name) and name not in vars(model)]
    if added:
        from torch.distributed.fsdp import register_fsdp_forward_method

        for name in added:
            register_fsdp_forward_method(model, name)
    try:
        yield
    finally:
        for name in added:  # Left in place, they would run FSDP2's hooks twice when `forward` calls them in training.
            delattr(model, name)
