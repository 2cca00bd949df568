"""Hooks that decide which parameters decay, and how much."""

import math
from typing import Any

from torch import nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.optim.optimizers import groups_that_set
from pimm.utils.errors import ConfigError

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# The attributes in which torch's schedulers keep one value per parameter group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def _require_decay(optimizer: Any) -> None:
    if not all("weight_decay" in group for group in optimizer.param_groups):
        raise ConfigError(f"{type(optimizer).__name__} has no weight_decay. Remove the hook, or change optimizer.type.")


@HOOKS.register_module(["WeightDecayScheduler", "WeightDecaySchedular"])
class WeightDecayScheduler(HookBase):
    """Moves the weight decay from `base_value` to `final_value` along a cosine. Logs `params/wd`.

    The cosine spans the share `warmup_ratio` of the run, and `final_value` holds from there on.
    It leaves alone the groups of `WeightDecayExclusion`, and those whose entry in `param_dicts` sets a decay.
    """

    draws_random = False

    def __init__(self, base_value: float = 0.04, final_value: float = 0.2, warmup_ratio: float = 1.0) -> None:
        if not 0 < warmup_ratio <= 1:
            raise ConfigError(f"warmup_ratio={warmup_ratio} must be above 0, and at most 1.")
        if min(base_value, final_value) < 0:
            raise ConfigError(f"base_value={base_value} and final_value={final_value} must be at least 0.")
        self.base_value = base_value
        self.final_value = final_value
        self.warmup_ratio = warmup_ratio

    def check_setup(self) -> None:
        _require_decay(self.trainer.optimizer)
        if self.trainer.total_steps is None:
            raise ConfigError("It needs the number of steps, which this data does not tell. Set max_iter.")
        options = [key for key in self.trainer.cfg._cli_options if key.startswith("optimizer.")]
        if overruled := [key for key in options if key.endswith(".weight_decay")]:
            raise ConfigError(
                f"{overruled[0]} has no effect, since this hook sets it. Change base_value and final_value."
            )

    def before_train(self) -> None:
        trainer = self.trainer
        self._fixed = groups_that_set("weight_decay", trainer.cfg.param_dicts, trainer.optimizer, trainer.module)
        trainer.logger.info(
            f"The weight decay goes from {self.base_value} to {self.final_value}, in place of the optimizer's."
        )

    def _value(self, step: int) -> float:
        span = self.warmup_ratio * (self.trainer.total_steps or 1)
        cosine = math.cos(math.pi * min(step, span) / span)
        return self.final_value + (self.base_value - self.final_value) * (1 + cosine) / 2

    def before_step(self) -> None:
        value = self._value(self.trainer.global_step)
        for place, group in enumerate(self.trainer.optimizer.param_groups):
            if group.get("apply_wd", True) and place not in self._fixed:
                group["weight_decay"] = value

    def after_step(self) -> None:
        self.trainer.log({"params/wd": self._value(self.trainer.global_step - 1)})


@HOOKS.register_module()
class WeightDecayExclusion(HookBase):
    """Takes weight decay off biases, norm layers and other vectors.

    They move to new groups after the existing ones, and keep the learning-rate schedule of the group that they left.

    Args:
        exclude_bias_from_wd: Parameters whose name ends in "bias".
        exclude_norm_from_wd: Those of norm layers, and those with "norm" in their name.
        exclude_gamma_from_wd: Those with "gamma" in their name.
        exclude_token_from_wd: Those with "token" in their name.
        exclude_ndim_1_from_wd: Those with at most one dimension.
    """

    draws_random = False

    def __init__(
        self,
        exclude_bias_from_wd: bool = True,
        exclude_norm_from_wd: bool = True,
        exclude_gamma_from_wd: bool = True,
        exclude_token_from_wd: bool = True,
        exclude_ndim_1_from_wd: bool = True,
    ) -> None:
        self.exclude_bias = exclude_bias_from_wd
        self.exclude_norm = exclude_norm_from_wd
        self.exclude_vectors = exclude_ndim_1_from_wd
        words = {"norm": exclude_norm_from_wd, "gamma": exclude_gamma_from_wd, "token": exclude_token_from_wd}
        self.words = [word for word, wanted in words.items() if wanted]

    def check_setup(self) -> None:
        _require_decay(self.trainer.optimizer)

    def _excludes(self, name: str, parameter: nn.Parameter) -> bool:
        owner, _, leaf = name.rpartition(".")
        return (
            (self.exclude_bias and leaf.endswith("bias"))
            or (self.exclude_norm and isinstance(self.trainer.module.get_submodule(owner), _NORMS))
            or (self.exclude_vectors and parameter.ndim <= 1)
            or any(word in name.lower() for word in self.words)
        )

    def before_train(self) -> None:
        optimizer = self.trainer.optimizer
        excluded = {p for name, p in self.trainer.module.named_parameters() if self._excludes(name, p)}
        for place, group in enumerate(list(optimizer.param_groups)):
            moves = [parameter in excluded for parameter in group["params"]]
            if any(moves) and group.get("apply_wd", True):
                optimizer.param_groups.append(_split_off(group, moves) | {"weight_decay": 0.0, "apply_wd": False})
                _copy_schedule(self.trainer.scheduler, place)
        size = sum(parameter.numel() for parameter in excluded)
        self.trainer.logger.info(f"No weight decay for {len(excluded)} tensors, with {size:,} parameters.")


def _split_off(group: dict[str, Any], moves: list[bool]) -> dict[str, Any]:
    """A copy of `group` with the parameters that move, which `group` itself loses."""
    new = dict(group)
    for key in {"params", "param_names"} & group.keys():
        new[key] = [item for item, moved in zip(group[key], moves, strict=True) if moved]
        group[key] = [item for item, moved in zip(group[key], moves, strict=True) if not moved]
    return new


def _copy_schedule(scheduler: Any, place: int) -> None:
    for name in _PER_GROUP:
        if isinstance(values := getattr(scheduler, name, None), list):
            setattr(scheduler, name, [*values, values[place]])
    for inner in getattr(scheduler, "_schedulers", ()):
        _copy_schedule(inner, place)
