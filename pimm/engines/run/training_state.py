"""The state of training beside the weights: optimizers, schedules, and what hooks have done to the model."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pimm.checkpoint.weights import load_weights
from pimm.engines.loop.progress import Progress
from pimm.engines.run.resume import Resume
from pimm.engines.step.stepper import Trainable
from pimm.optim import restoring
from pimm.parallel import Parallel, unwrap
from pimm.utils.errors import ConfigError, some
from pimm.utils.modes import set_training_modes, training_modes

logger = logging.getLogger("pimm")

State = dict[str, Any]
Saved = nn.Module | Optimizer | LRScheduler | torch.amp.GradScaler


class ModelState:
    """The parameters that were frozen or thawed after `before_train`, and the modules that were put in eval mode."""

    def __init__(self, parallel: Parallel, progress: Progress) -> None:
        self._parallel = parallel
        self._progress = progress
        self._at_start: dict[str, bool] = {}

    def note_start(self) -> None:
        """What the config and `before_train` decide is not saved, so a resume may change it."""
        self._at_start = self._trains()

    def _trains(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parallel.module.named_parameters()}

    def state_dict(self) -> State:
        changed = {name: trains for name, trains in self._trains().items() if trains != self._at_start.get(name)}
        if self._progress.round_is_closed:  # The next round begins with `model.train()`.
            return {"requires_grad": changed, "in_eval_mode": None}
        modes = training_modes(self._parallel.module)
        return {"requires_grad": changed, "in_eval_mode": [name for name in modes if not modes[name]]}

    def load_state_dict(self, state: State | None) -> None:
        """Formats before 3 have none."""
        if state is None:
            return
        module = self._parallel.module
        self._parallel.reshard()
        trains = self._at_start | state["requires_grad"]
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(trains.get(name, parameter.requires_grad))
        if state["in_eval_mode"] is not None:
            in_eval_mode = set(state["in_eval_mode"])
            set_training_modes(module, {name: name not in in_eval_mode for name, _ in module.named_modules()})


_MOST_MEMBERS = 10_000


def optimization_state(trainable: Trainable, module: nn.Module) -> State:
    return {
        "optimizer": trainable.optimizer.state_dict(),
        "optimizer_layout": restoring.layout_of(trainable.optimizer, trainable.scheduler, module),
        "scheduler": trainable.scheduler.state_dict(),
        "scaler": None if trainable.scaler is None else trainable.scaler.state_dict(),
    }


def load_optimization(
    state: State, trainable: Trainable, module: nn.Module, resume: Resume, progress: Progress
) -> Optimizer:
    """Restore the optimizer, the schedule and the loss scale. Returns the optimizer, which may be a new one."""
    optimizer = trainable.optimizer
    saved = state.pop("optimizer")
    layout = state.get("optimizer_layout")
    if not resume.is_ours:
        resume.renumber_parameters(saved, module, optimizer)
    elif layout is not None and not resume.has_new_groups:
        optimizer = restoring.laid_out_like(layout, saved["param_groups"], optimizer, module)

    is_from_config = optimizer is trainable.optimizer and (layout is None or layout["is_scheduled"])
    if resume.rebuilds_schedule and is_from_config:
        restoring.load_optimizer(optimizer, saved, keeps_options=True)
        restoring.move_schedule(trainable.scheduler, optimizer, progress.updates, progress.total_steps)
    else:
        restoring.load_optimizer(optimizer, saved)
        restoring.load_scheduler(trainable.scheduler, state["scheduler"], layout, optimizer)
    if trainable.scaler is not None and state.get("scaler"):
        trainable.scaler.load_state_dict(state["scaler"])
    return optimizer


def attribute_states(attributes: Mapping[str, Any], module: nn.Module) -> State:
    """The state of each further optimizer, scheduler, loss scale and module among a trainer's `attributes`."""
    return {name: part.state_dict() for name, part in _further_parts(attributes, module)}


def load_attributes(states: State | None, attributes: Mapping[str, Any], module: nn.Module) -> None:
    parts = dict(_further_parts(attributes, module))
    states = states or {}
    if absent := sorted(states.keys() - parts.keys()):
        raise ConfigError(
            f"Cannot resume: the checkpoint holds the trainer's {some(absent)}, which this job has not made. "
            "Make them in a build_ method, or in before_train."
        )
    for name, part in parts.items():
        if name not in states:
            logger.info(f"The checkpoint has no state for the trainer's {name}, which starts afresh.")
        elif isinstance(part, nn.Module):
            load_weights(part, states[name], strict=True)
        elif isinstance(part, Optimizer):
            restoring.load_optimizer(part, states[name])
        else:
            part.load_state_dict(states[name])


def _further_parts(attributes: Mapping[str, Any], module: nn.Module) -> Iterator[tuple[str, Saved]]:
    """Those in lists and dicts count too. Whatever is saved under another name does not."""
    seen = {id(attributes[name]) for name in ("optimizer", "scheduler", "scaler")}
    seen.update(map(id, module.modules()))
    for name, value in _with_members(attributes):
        if not isinstance(value, Saved):
            continue
        part = unwrap(value) if isinstance(value, nn.Module) else value
        is_empty = isinstance(part, nn.Module) and (name == "model" or not part.state_dict())
        if id(part) not in seen and not is_empty:
            seen.add(id(part))
            yield name, part


def _with_members(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The attributes, with a dict or a list replaced by its members. A long one holds data, and is not searched."""
    for name, value in attributes.items():
        if type(value) is dict and len(value) <= _MOST_MEMBERS:
            yield from ((f"{name}.{key}", member) for key, member in value.items())
        elif type(value) in (list, tuple) and len(value) <= _MOST_MEMBERS and name != "hooks":
            yield from ((f"{name}.{index}", member) for index, member in enumerate(value))
        else:
            yield name, value
