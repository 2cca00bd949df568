"""A moving average of the weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.parallel.dtensors import local, shard_like
from pimm.utils.errors import CheckpointError, ConfigError
from pimm.utils.torch_compat import foreach_copy_, foreach_lerp_, own_buffers, own_parameters, unsaved_buffer_names

_CONVERTED_AT_ONCE = 2**24  # Elements. Bounds the float32 copy that half-precision weights need during an update.


def power_exponent(relative_width: float) -> float:
    """The γ for which s² = (γ+1) / ((γ+2)² (γ+3)), from arXiv 2312.02696."""
    inverse = relative_width**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


class _Slot(NamedTuple):
    """Where a tensor lives. It is looked up at each use, because a module may replace its buffers."""

    table: dict[str, Any]
    key: str
    names: list[str]  # Several, if the tensor is tied.


@HOOKS.register_module()
class ModelEMA(HookBase):
    """Keeps a float32 moving average of the weights, for evaluators with `is_ema` and for `--ema`.

    Tied weights are averaged once. Frozen weights cost nothing until they first train. Floating buffers are averaged,
    and the others stay live.

    Args:
        decay: A constant decay, such as 0.9999.
        relative_width: In its place, the width of a power average. The default, 0.1, suits a run of any length.
    """

    draws_random = False
    shared_state = True

    def __init__(self, decay: float | None = None, relative_width: float | None = None) -> None:
        if decay is not None and relative_width is not None:
            raise ConfigError("Give decay (a constant average) or relative_width (a power average), not both.")
        if decay is not None and not 0 <= decay < 1:
            raise ConfigError(f"decay={decay} must be at least 0 and below 1. 0.9999 is usual.")
        if relative_width is not None and not 0 < relative_width < 12**-0.5:
            raise ConfigError(f"relative_width={relative_width} must lie between 0 and 0.288. 0.1 is usual.")
        self.decay = decay
        self.gamma = power_exponent(relative_width or 0.1)
        self.updates = 0
        self._slots: list[_Slot] = []
        self._averages: list[Tensor] = []
        self._frozen: list[_Slot] = []
        self._step: int | None = None
        self._watched: Any = None

    def beta(self, update: int) -> float:
        """The share of the old average that update number `update`, from 1, keeps."""
        return (1 - 1 / update) ** (self.gamma + 1) if self.decay is None else self.decay

    def check_setup(self) -> None:
        if self.trainer.ema is not self:
            raise ConfigError("The hooks hold another average already, and evaluators can use only one. Remove one.")

    def before_epoch(self) -> None:
        self._start()  # Not in `before_train`, where a later hook may still set the weights.

    def before_step(self) -> None:
        if self._frozen and self._watched is not self.trainer.optimizer:  # A hook may have replaced it.
            self._watched = self.trainer.optimizer
            self._watched.register_step_pre_hook(lambda *_: self._thaw())

    def after_step(self) -> None:
        self._catch_up()

    def _start(self) -> None:
        if self._step is not None:
            return
        self._step = self.trainer.global_step
        self.trainer.parallel.reshard()
        for slot in _find_slots(self.trainer.module):
            tensor = slot.table[slot.key]
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self._frozen.append(slot)
            # A mask of -inf is a constant, and averaging would turn it into NaN.
            elif isinstance(tensor, nn.Parameter) or local(tensor).isfinite().all():
                self._track(slot)

    def _thaw(self) -> None:
        """Start the average of each weight that has begun to train, from the value that it had while frozen."""
        if any(slot.table[slot.key].requires_grad for slot in self._frozen):
            self.trainer.parallel.reshard()
            frozen = self._frozen
            self._frozen = []
            for slot in frozen:
                if slot.table[slot.key].requires_grad:
                    self._track(slot)
                else:
                    self._frozen.append(slot)

    def _track(self, slot: _Slot) -> None:
        tensor = slot.table[slot.key].detach()
        self._slots.append(slot)
        self._averages.append(tensor.to(torch.complex64 if tensor.is_complex() else torch.float32, copy=True))

    def _catch_up(self) -> None:
        """Take in the last step, once. A hook that comes earlier in the list thus sees the same average as a later."""
        self._start()
        if self._step == self.trainer.global_step:
            return
        self._step = self.trainer.global_step
        if not self.trainer.step_skipped:
            self._update()

    @torch.no_grad()
    def _update(self) -> None:
        self.trainer.parallel.reshard()
        self._thaw()
        self.updates += 1
        _lerp(*self._tensors(), 1 - self.beta(self.updates))

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's part of the averages, and of the live tensors."""
        live = [table[key] for table, key, _ in self._slots]
        if not self.trainer.parallel.is_sharded:
            return self._averages, live
        return [local(average) for average in self._averages], [local(tensor) for tensor in live]

    def _overwrite(self, values: list[Tensor]) -> None:
        self.trainer.parallel.reshard()
        with torch.no_grad():
            foreach_copy_(self._tensors()[1], values)
        torch.clear_autocast_cache()

    @contextmanager
    def ema_scope(self) -> Iterator[None]:
        """Within the block the model holds the average. The live weights come back exactly, whatever happens."""
        self._catch_up()
        self.trainer.parallel.reshard()
        with torch.no_grad():
            averages, live = self._tensors()
            saved = [tensor.clone() for tensor in live]
        try:
            self._overwrite(averages)
            yield
        finally:
            self._overwrite(saved)

    def state_dict(self) -> dict[str, Any]:
        self._start()
        pairs = zip(self._slots, self._averages, strict=True)
        return {"updates": self.updates, "ema_state_dict": {name: mean for slot, mean in pairs for name in slot.names}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start()
        self.trainer.parallel.reshard()
        saved = state["ema_state_dict"]
        slots = self._slots + self._frozen
        self.updates = state["updates"]
        self._slots = []
        self._averages = []
        self._frozen = []
        for slot in slots:
            if slot.names[0] not in saved and isinstance(slot.table[slot.key], nn.Parameter):
                self._frozen.append(slot)
                continue
            self._track(slot)
            if slot.names[0] in saved:
                _restore(self._averages[-1], saved[slot.names[0]], slot.names[0])


def _find_slots(model: nn.Module) -> list[_Slot]:
    """Each floating parameter and saved buffer once, with all of its names."""
    slots: dict[int, _Slot] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (own_parameters(module), own_buffers(module)):
            for key, tensor in table.items():
                if tensor is None or key in unsaved_buffer_names(module):
                    continue
                if tensor.is_floating_point() or tensor.is_complex():
                    slot = slots.setdefault(id(tensor), _Slot(table, key, []))
                    slot.names.append(f"{prefix}.{key}" if prefix else key)
    # A wrapper, such as activation checkpointing's, may give its tensors other names in the state dict.
    saved_names: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        saved_names.setdefault(id(value), []).append(name)
    return [slot._replace(names=saved_names.get(identity, slot.names)) for identity, slot in slots.items()]


def _restore(average: Any, saved: Tensor, name: str) -> None:
    if saved.shape != average.shape:
        raise CheckpointError(f"The saved average of {name} is {tuple(saved.shape)}, not {tuple(average.shape)}.")
    local(average).copy_(local(shard_like(saved, average)))


def _lerp(averages: list[Tensor], live: list[Tensor], weight: float) -> None:
    """average += weight * (live - average). Weights of another dtype are converted a part at a time."""
    if all(average.dtype is tensor.dtype for average, tensor in zip(averages, live, strict=True)):
        foreach_lerp_(averages, live, weight)
        return
    parts = math.ceil(sum(average.numel() for average in averages) / _CONVERTED_AT_ONCE)
    for part in range(min(parts, len(averages))):
        converted = [torch.empty_like(average) for average in averages[part::parts]]
        foreach_copy_(converted, live[part::parts])
        foreach_lerp_(averages[part::parts], converted, weight)
