"""Puts an optimizer and its schedule back as a checkpoint has them, with whatever hooks had done to them by then."""

import copy
import logging
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pimm.optim.optimizers import OPTIMIZERS
from pimm.parallel.dtensors import is_sharded_tensor, shard_like
from pimm.utils.errors import ConfigError
from pimm.utils.nested import map_leaves

logger = logging.getLogger("pimm")

# These choose a kernel for this job's device, and are no part of the run.
_KERNEL_OPTIONS = {"fused", "foreach", "capturable"}

State = dict[str, Any]


class Scheduler(Protocol):
    """What the trainer asks of a learning rate schedule."""

    def step(self) -> None: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> None: ...


def layout_of(optimizer: Optimizer, scheduler: Scheduler, module: nn.Module) -> State:
    """What the optimizer's own state does not say: its class, its parameters' names, and what drives it."""
    return {
        "type": type(optimizer).__name__,
        "groups": _names_by_group(optimizer, module),
        "scheduler": type(scheduler).__name__,
        "is_scheduled": getattr(scheduler, "optimizer", optimizer) is optimizer,
    }


def _names_by_group(optimizer: Optimizer, module: nn.Module) -> list[list[str | None]]:
    names = {parameter: name for name, parameter in module.named_parameters()}
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def laid_out_like(saved: State, groups: list[State], optimizer: Optimizer, module: nn.Module) -> Optimizer:
    """An optimizer of the class and with the groups that the run had when it saved `groups`.

    They differ from the config's where a hook once replaced the optimizer, or added a group.
    """
    has_same_type = type(optimizer).__name__ == saved["type"]
    if has_same_type and _names_by_group(optimizer, module) == saved["groups"]:
        return optimizer
    parameters = dict(module.named_parameters())
    kind: Any = type(optimizer) if has_same_type else OPTIMIZERS.get(saved["type"])
    if kind is None or any(name not in parameters for names in saved["groups"] for name in names):
        raise ConfigError(
            f"Cannot resume: a hook had changed the optimizer to a {saved['type']} with groups of sizes "
            f"{list(map(len, saved['groups']))}, which pimm cannot build. Let it do so again in before_train."
        )
    pairs = zip(groups, saved["groups"], strict=True)
    regrouped = [group | {"params": [parameters[name] for name in names]} for group, names in pairs]
    if not has_same_type:
        return kind(regrouped)
    optimizer.param_groups = regrouped
    return optimizer


def load_scheduler(scheduler: Any, saved: State, layout: State | None, optimizer: Optimizer) -> None:
    """Load the schedule's state. One that no longer drove the optimizer, after a hook replaced that, stays apart."""
    if layout is not None and layout["scheduler"] != type(scheduler).__name__:
        raise ConfigError(
            f"Cannot resume: a hook had replaced the scheduler by a {layout['scheduler']}. "
            "Let it do so again in before_train, once trainer.global_step is past that point."
        )
    scheduler.load_state_dict(saved)
    if layout is None or not hasattr(scheduler, "optimizer"):
        return
    for part in _with_inner(scheduler):
        if layout["is_scheduled"]:
            part.optimizer = optimizer
        elif part.optimizer is optimizer:
            part.optimizer = copy.copy(optimizer)
            count = len(getattr(part, "base_lrs", optimizer.param_groups))
            part.optimizer.param_groups = [_unused_group() for _ in range(count)]


def _with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_inner(inner)


def _unused_group() -> State:
    """A group for a schedule to write its learning rates to, with every key that torch's schedules read."""
    keys = ("lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
    return dict.fromkeys(keys, 0.0) | {"betas": (0.0, 0.0)}


def load_optimizer(optimizer: Optimizer, saved: State, keeps_options: bool = False) -> None:
    """Load the state as it was saved. With `keeps_options`, the learning rates and the like stay as they are now."""
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != sizes:
        raise ConfigError(
            f"Cannot resume: the checkpoint's parameter groups have sizes {saved_sizes}, not {sizes}. "
            "Restore param_dicts. A hook that has added a group must add it again in before_train."
        )
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(saved_group["params"], group["params"], strict=True):
            state = saved["state"].get(index, {})
            shard_like(state, dict.fromkeys(state, parameter))
        kept = group.keys() - {"params"} if keeps_options else group.keys() & _KERNEL_OPTIONS
        saved_group.update({key: group[key] for key in kept})
    # As hooks, so that an optimizer that overrides `load_state_dict` works on the state as it was saved.
    received: list[State] = []
    with (
        optimizer.register_load_state_dict_pre_hook(lambda _, state: received.append(state)),
        optimizer.register_load_state_dict_post_hook(lambda _: _undo_casts(optimizer, received[-1]), prepend=True),
    ):
        optimizer.load_state_dict(saved)


def move_schedule(scheduler: Scheduler, optimizer: Optimizer, updates: int, total_steps: int | None) -> None:
    """Bring a schedule that is new from the config to where the run stands."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*`lr_scheduler.step\(\)`")
        for _ in range(min(updates, total_steps or updates)):
            scheduler.step()
    logger.info(
        f"The schedule is rebuilt from the config, for {total_steps} steps, and moved on by {updates} updates. "
        f"The learning rate is now {float(optimizer.param_groups[0]['lr']):.3g}."
    )


def _undo_casts(optimizer: Optimizer, saved: State) -> None:
    """torch casts all state but `step` to its parameter's dtype, and garbles strings. Put back what was saved."""
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(saved_group["params"], group["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                if key != "step":
                    optimizer.state[parameter][key] = _placed(value, parameter, bool(group.get("fused")))


def _placed(state: Any, parameter: Tensor, is_fused: bool) -> Any:
    """On the parameter's device. A fused kernel walks both as flat memory, so there the layouts must match too."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or is_sharded_tensor(leaf):
            return leaf
        if is_fused and leaf.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=leaf.dtype).copy_(leaf)
        return leaf.to(parameter.device)

    return map_leaves(state, place, share=True)
