"""Notices steps whose loss or gradient is far larger than those before it."""

import math
import statistics
from collections import deque
from typing import Any

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.engines.step.stepper import StepResult
from pimm.utils.errors import ConfigError
from pimm.utils.process import inspect_command

_NAMES = {"loss": "the loss", "grad_norm": "the gradient's norm"}
_DEVIATIONS_PER_MAD = 1.4826  # For a normal distribution.
_LEAST_DEVIATION = 0.1  # Of the median, so that a ripple on a very smooth curve is no spike.


@HOOKS.register_module()
class SpikeGuard(HookBase):
    """Notes steps whose loss or gradient norm is far above its recent level, as `spike/loss` or `spike/grad_norm`.

    The level is the median. The deviation is estimated from the median absolute deviation, and is at least a tenth of
    the level. Spikes enter the window too, so a lasting change is soon accepted. It reads the device at each step.

    Args:
        threshold: The standard deviations above the level that make a spike.
        window: The number of recent steps.
        warmup: Nothing is judged until so many steps are known.
        skip: True leaves such a step's update out.
    """

    draws_random = False
    shared_state = True

    def __init__(self, threshold: float = 10.0, window: int = 100, warmup: int = 10, skip: bool = False) -> None:
        if not threshold > 0:
            raise ConfigError(f"threshold={threshold} must be above 0.")
        if not 2 <= warmup <= window:
            raise ConfigError(f"warmup={warmup} must be at least 2, and at most window={window}.")
        self.threshold = threshold
        self.warmup = warmup
        self.skip = skip
        self.recent: dict[str, deque[float]] = {name: deque(maxlen=window) for name in _NAMES}

    def before_train(self) -> None:
        self.trainer.add_update_check(self._allows)

    def after_step(self) -> None:
        if self.trainer.step_result.is_custom:
            raise ConfigError("SpikeGuard watches pimm's own update, which this trainer's run_step replaces.")

    def _allows(self, result: StepResult) -> bool:
        assert result.loss is not None and result.grad_norm is not None
        values = {"loss": float(result.loss), "grad_norm": float(result.grad_norm)}
        # What is not finite is for `on_nonfinite` to decide, and a step with nothing to learn from has no level.
        if not all(map(math.isfinite, values.values())) or not values["grad_norm"]:
            return True
        spikes = {name: value for name, value in values.items() if value > self._limit(self.recent[name])}
        if spikes:
            self._report(spikes)
        for name, value in values.items():
            self.recent[name].append(value)
        return not (spikes and self.skip)

    def _limit(self, values: deque[float]) -> float:
        if len(values) < self.warmup:
            return math.inf
        level = statistics.median(values)
        deviation = _DEVIATIONS_PER_MAD * statistics.median(abs(value - level) for value in values)
        return level + self.threshold * max(deviation, _LEAST_DEVIATION * abs(level))

    def _report(self, spikes: dict[str, float]) -> None:
        trainer = self.trainer
        step = trainer.global_step + 1
        trainer.log({f"spike/{name}": value for name, value in spikes.items()})
        if trainer.is_main:
            found = " and ".join(
                f"{_NAMES[name]} is {value:.4g} (lately {statistics.median(self.recent[name]):.4g})"
                for name, value in spikes.items()
            )
            trainer.logger.warning(
                f"Spike at step {step}{', which is skipped' if self.skip else ''}: {found}. "
                f"To see its samples: {inspect_command(trainer.cfg.save_path, step)}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {name: list(values) for name, values in self.recent.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = {name: deque(state[name], values.maxlen) for name, values in self.recent.items()}
