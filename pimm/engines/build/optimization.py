"""The optimizer, the scheduler and the loss scaler: the one place that holds them, since a hook may replace any."""

import logging
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pimm.parallel.dtensors import is_sharded_tensor, shard_like
from pimm.utils.errors import ConfigError
from pimm.utils.nested import map_leaves

logger = logging.getLogger("pimm")

# These choose a kernel for this job's device, and are no part of the run.
_KERNEL_OPTIONS = {"fused", "foreach", "capturable"}


@dataclass
class Optimization:
    optimizer: Any = None
    scheduler: Any = None
    #: None except under fp16.
    scaler: Any = None
    #: Set before `load_state_dict`, to keep the config's rates and schedule in place of the saved ones.
    rebuilds_schedule: bool = False
    _options: list[dict[str, Any]] = field(default_factory=list)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        scaler = self.scaler and self.scaler.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "scheduler": self.scheduler.state_dict(), "scaler": scaler}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After `before_train`, in which hooks may have regrouped the parameters."""
        self._load_optimizer(state.pop("optimizer"))
        if not self.rebuilds_schedule:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.scaler is not None and state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])

    def _load_optimizer(self, saved: dict[str, Any]) -> None:
        groups = self.optimizer.param_groups
        then, now = ([len(group["params"]) for group in own] for own in (saved["param_groups"], groups))
        if then != now:
            raise ConfigError(
                f"Cannot resume: the checkpoint's parameter groups have sizes {then}, not {now}. "
                "Restore param_dicts. A hook that has added a group must add it again in before_train."
            )
        for theirs, ours in zip(saved["param_groups"], groups, strict=True):
            for index, parameter in zip(theirs["params"], ours["params"], strict=True):
                own = saved["state"].get(index, {})
                shard_like(own, dict.fromkeys(own, parameter))
            kept = ours.keys() - {"params"} if self.rebuilds_schedule else ours.keys() & _KERNEL_OPTIONS
            theirs.update({key: ours[key] for key in kept})
        # As hooks, so that an optimizer that overrides `load_state_dict` works on the state as it was saved.
        received: list[dict[str, Any]] = []
        with (
            self.optimizer.register_load_state_dict_pre_hook(lambda _, state: received.append(state)),
            self.optimizer.register_load_state_dict_post_hook(lambda own: _undo_casts(own, received[-1]), prepend=True),
        ):
            self.optimizer.load_state_dict(saved)

    def move_schedule(self, updates: int, total_steps: int | None) -> None:
        """Bring a schedule that is new from the config to where the run stands."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`lr_scheduler.step\(\)`")
            for _ in range(min(updates, total_steps or updates)):
                self.scheduler.step()
        logger.info(
            f"The schedule is rebuilt from the config, for {total_steps} steps, and moved on by {updates} updates. "
            f"The rate is now {float(self.optimizer.param_groups[0]['lr']):.3g}."
        )

    def remember_options(self) -> None:
        self._options = [{key: own[key] for key in own if key != "params"} for own in self.optimizer.param_groups]

    def recall_options(self) -> None:
        """Undo what has been done to the rates and the other options since `remember_options`."""
        for group, options in zip(self.optimizer.param_groups, self._options, strict=False):
            group.update(options)


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch casts all state but `step` to its parameter's dtype, and garbles strings. Put back what was saved."""
    for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(theirs["params"], ours["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                if key != "step":
                    optimizer.state[parameter][key] = _placed(value, parameter, bool(ours.get("fused")))


def _placed(state: Any, parameter: Tensor, is_fused: bool) -> Any:
    """On the parameter's device. A fused kernel walks both as flat memory, so there the layouts must match too."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or is_sharded_tensor(leaf):
            return leaf
        if is_fused and leaf.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=leaf.dtype).copy_(leaf)
        return leaf.to(parameter.device)

    return map_leaves(state, place, share=True)
