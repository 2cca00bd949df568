"""Learning-rate schedules over `total_steps` updates. Each steps once per update."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from pimm.utils.arguments import parameters
from pimm.utils.errors import ConfigError
from pimm.utils.registry import Registry

SCHEDULERS = Registry("schedulers")
_SUPPLIED = ("optimizer", "total_steps")
_USUAL_MOMENTUM = (0.85, 0.95)


class ConstantRate:
    """The scheduler of `scheduler=None`. It leaves the learning rates alone, so a hook may set them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def step(self) -> None:
        pass

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Factor(lr_scheduler.LRScheduler):
    """The initial rate times a function of the step."""

    def factor(self, step: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[Any]:
        factor = self.factor(self.last_epoch)
        return [rate * factor for rate in self.base_lrs]


@SCHEDULERS.register_module()
class MultiStepWithWarmupLR(_Factor):
    """Multiplies the learning rate by `gamma` at each of the `milestones`, after a linear warm-up.

    The milestones and `warmup_rate` are fractions of the run. The warm-up starts at `warmup_scale` times the rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[float],
        total_steps: int,
        gamma: float = 0.1,
        warmup_rate: float = 0.05,
        warmup_scale: float = 1e-6,
    ) -> None:
        if not all(0 <= milestone <= 1 for milestone in milestones):
            raise ConfigError(f"milestones={milestones!r} must be fractions of the run, from 0 to 1.")
        # Rounded, so that 0.07 of 100 steps is step 7 and not a hair beyond it.
        self.milestones = [round(milestone * total_steps, 6) for milestone in milestones]
        self.gamma = gamma
        self.warmup_steps = warmup_rate * total_steps
        self.warmup_scale = warmup_scale
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        ramp = 1 - (1 - step / self.warmup_steps) * (1 - self.warmup_scale) if step < self.warmup_steps else 1
        return ramp * self.gamma ** sum(step >= milestone for milestone in self.milestones)


@SCHEDULERS.register_module()
class MultiStepLR(MultiStepWithWarmupLR):
    """Multiplies the learning rate by `gamma` at each of the `milestones`, which are fractions of the run."""

    def __init__(self, optimizer: Optimizer, milestones: Sequence[float], total_steps: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, milestones, total_steps, gamma, warmup_rate=0)


@SCHEDULERS.register_module()
class PolyLR(_Factor):
    """The learning rate times (1 - step / (steps + 1)) ** `power`."""

    def __init__(self, optimizer: Optimizer, total_steps: int, power: float = 0.9) -> None:
        self.total_steps = total_steps
        self.power = power
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return (1 - step / (self.total_steps + 1)) ** self.power


@SCHEDULERS.register_module()
class ExpLR(_Factor):
    """The learning rate times `gamma` ** (step / steps)."""

    def __init__(self, optimizer: Optimizer, total_steps: int, gamma: float = 0.9) -> None:
        self.total_steps = total_steps
        self.gamma = gamma
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return self.gamma ** (step / self.total_steps)


@SCHEDULERS.register_module()
class WarmupLinearLR(_Factor):
    """A linear rise from 0 over `warmup`, and then a straight line down to `min_lr_ratio` of the peak.

    `warmup` is a share of the run if under 1, and else a number of steps.
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float = 0.03, min_lr_ratio: float = 0.0) -> None:
        if not 0 <= min_lr_ratio <= 1:
            raise ConfigError(f"min_lr_ratio={min_lr_ratio} must be from 0 to 1.")
        self.total_steps = total_steps
        self.min_lr_ratio = min_lr_ratio
        self.warmup_steps = _steps("warmup", warmup, total_steps)
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return step / self.warmup_steps
        left = self.decay(min(step, self.total_steps) - self.warmup_steps, max(self.total_steps - self.warmup_steps, 1))
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * left

    def decay(self, step: int, steps: int) -> float:
        """From 1 to 0, over the `steps` after the warm-up."""
        return 1 - step / steps


@SCHEDULERS.register_module()
class WarmupCosineLR(WarmupLinearLR):
    """As `WarmupLinearLR`, but down along half a cosine."""

    def decay(self, step: int, steps: int) -> float:
        return (1 + math.cos(math.pi * step / steps)) / 2


@SCHEDULERS.register_module()
class WarmupStableDecayLR(WarmupLinearLR):
    """As `WarmupLinearLR`, but level until the last `decay` of the run, a share or a number of steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: float = 0.03,
        decay: float = 0.2,
        min_lr_ratio: float = 0.0,
    ) -> None:
        self.decay_steps = max(_steps("decay", decay, total_steps), 1)
        super().__init__(optimizer, total_steps, warmup, min_lr_ratio)

    def decay(self, step: int, steps: int) -> float:
        return min((steps - step) / min(self.decay_steps, steps), 1)


def _steps(name: str, length: float, total_steps: int) -> int:
    if not 0 <= length <= total_steps:
        raise ConfigError(f"{name}={length} must be a share of the run, or at most its {total_steps} steps.")
    return math.ceil(round(length * total_steps, 6) if length < 1 else length)


@SCHEDULERS.register_module()
class CosineAnnealingLR(lr_scheduler.CosineAnnealingLR):
    """One half-cosine down to `eta_min`. A group whose learning rate is below that keeps it."""

    def __init__(self, optimizer: Optimizer, total_steps: int, eta_min: float = 0) -> None:
        super().__init__(optimizer, T_max=total_steps, eta_min=eta_min)

    def get_lr(self) -> list[Any]:
        rates = zip(super().get_lr(), self.base_lrs, strict=False)
        return [initial if initial < self.eta_min else rate for rate, initial in rates]


@SCHEDULERS.register_module()
class OneCycleLR(lr_scheduler.OneCycleLR):
    """torch's one-cycle policy (arXiv 1708.07120): the learning rate rises to `max_lr`, and then falls.

    Args:
        max_lr: The peak of the first group. The others keep their ratio to it. A list gives each group's peak.
        pct_start: The share of the run that rises or, above 1, a number of steps.
        anneal_strategy: "cos" or "linear".
        cycle_momentum: True moves the momentum (Adam's first beta) from `max_momentum` to `base_momentum` and back.
            None does so unless the optimizer's momentum lies outside that range, and so was chosen on purpose.
        div_factor: The peak over the first rate.
        final_div_factor: The first rate over the last.
        three_phase: Falls to the first rate as fast as it rose, and only then to the last.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int,
        pct_start: float = 0.3,
        anneal_strategy: Any = "cos",
        cycle_momentum: bool | None = None,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        share = float(pct_start / total_steps if pct_start > 1 else pct_start)
        if share > 1:
            raise ConfigError(f"pct_start={pct_start} is more than the run's {total_steps} steps.")
        # torch divides by the length of each phase, which is 0 for a warm-up of one step or of the whole run.
        if share * total_steps == 1 or share == 1:
            share *= 1 - 1e-9
        if cycle_momentum is None:
            is_usual_range = (base_momentum, max_momentum) == _USUAL_MOMENTUM
            cycle_momentum = not is_usual_range or _has_usual_momentum(optimizer)
        super().__init__(
            optimizer,
            _peaks(max_lr, optimizer),
            total_steps,
            pct_start=share,
            anneal_strategy=anneal_strategy,
            cycle_momentum=cycle_momentum,
            base_momentum=base_momentum,
            max_momentum=max_momentum,
            div_factor=div_factor,
            final_div_factor=final_div_factor,
            three_phase=three_phase,
        )


def _peaks(max_lr: float | Sequence[float], optimizer: Optimizer) -> list[float]:
    if isinstance(max_lr, Sequence):
        return list(max_lr)
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    if rates[0] == 0:  # The first group is frozen, so there is no ratio to it.
        return [max_lr * rate / max(rates) if any(rates) else max_lr for rate in rates]
    return [max_lr * (rate / rates[0]) for rate in rates]


def _has_usual_momentum(optimizer: Optimizer) -> bool:
    """Whether each group's momentum lies within the range of the cycle, or is SGD's default of none."""
    if "momentum" not in optimizer.defaults and "betas" not in optimizer.defaults:
        return False
    low, high = _USUAL_MOMENTUM
    for group in optimizer.param_groups:
        is_usual = low <= group["betas"][0] <= high if "betas" in group else group["momentum"] == 0
        if not is_usual and not low <= group.get("momentum", -1) <= high:
            return False
    return True


def build_scheduler(cfg: dict[str, Any] | None, optimizer: Optimizer, total_steps: int | None = None) -> Any:
    """The scheduler of `cfg`. One that takes `total_steps` is given it, and `cfg` records it."""
    if cfg is None:
        return ConstantRate(optimizer)
    if problems := scheduler_problems(cfg):
        raise ConfigError("\n".join(problems))
    if total_steps is not None:
        cfg["total_steps"] = total_steps
    arguments = _arguments_of(cfg)
    rates_before = _distinct_rates(optimizer)
    scheduler = SCHEDULERS.build(arguments, {"optimizer": optimizer}, where="scheduler")
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise ConfigError("scheduler: ReduceLROnPlateau needs a metric at each call. Step it from a hook instead.")
    _check_rates(type(scheduler).__name__, arguments, rates_before, _distinct_rates(optimizer))
    return scheduler


def _arguments_of(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """`cfg`, with `total_steps` only if its class takes that."""
    known, takes_more = parameters(SCHEDULERS.resolve(cfg["type"]))
    arguments = dict(cfg)
    if "total_steps" in known and cfg.get("total_steps") is None:
        raise ConfigError("scheduler: it needs the number of steps, which this data does not tell. Set max_iter.")
    if "total_steps" not in known and not takes_more:
        arguments.pop("total_steps", None)
    return arguments


def _check_rates(name: str, arguments: Mapping[str, Any], before: set[float], after: set[float]) -> None:
    """`before` and `after` are the groups' distinct learning rates, without and with the scheduler."""
    if min(after) < 0:
        raise ConfigError(f"scheduler: these arguments give a learning rate below 0: {arguments}.")
    has_lists = any(isinstance(value, list | tuple) for value in arguments.values())
    has_levelled = len(before) > 1 and len(after) == 1 and after != {0}
    if has_levelled and not has_lists:
        raise ConfigError(
            f"scheduler: {name} gives all groups one learning rate, in place of their own {sorted(before)}. "
            "Give it a list, with a value for each group."
        )


def scheduler_problems(cfg: Mapping[str, Any]) -> list[str]:
    """What is wrong with the config's `scheduler`, as far as that shows without building it."""
    return SCHEDULERS.problems({key: cfg[key] for key in cfg if key != "total_steps"}, "scheduler", _SUPPLIED)


def _distinct_rates(optimizer: Optimizer) -> set[float]:
    return {float(group["lr"]) for group in optimizer.param_groups}
