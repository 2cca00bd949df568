"""A base for periodic hooks."""

from typing import Any

from pimm.engines.hooks.default import HookBase
from pimm.utils import comm
from pimm.utils.errors import ConfigError


def warn_if_never_due(hook: HookBase, argument: str, period: int) -> None:
    """Warn if the run is shorter than `period` steps, which the hook's `argument` sets."""
    total = hook.trainer.total_steps
    if total is not None and total < period and not hook.evaluates:
        hook.trainer.logger.warning(
            f"{type(hook).__name__} is due every {period} steps, so never in this run of {total}. Lower its {argument}."
        )


class EveryN(HookBase):
    """Calls `every_n_impl` after each `every_n` x `step_size` steps. `every_n=0` is off.

    With `run_at_start` it also fires after the run's first step, which a resume does not repeat.
    A hook that `evaluates` also fires after the last step, so that the final weights compete.
    `barrier_after_run` makes the ranks wait for each other afterwards.
    """

    every_n: int
    step_size = 1
    barrier_after_run = False
    run_at_start = False

    def __init__(
        self, every_n: int, step_size: int = 1, barrier_after_run: bool = False, run_at_start: bool = False
    ) -> None:
        if every_n < 0:
            raise ConfigError(f"every_n={every_n} must be at least 0, which turns the hook off.")
        if step_size < 1:
            raise ConfigError(f"step_size={step_size} must be at least 1.")
        self.every_n = every_n
        self.step_size = step_size
        self.barrier_after_run = barrier_after_run
        self.run_at_start = run_at_start

    def is_due(self, iteration: int) -> bool:
        """Whether the hook fires once `iteration` steps are done."""
        if not self.every_n:
            return False
        return iteration % (self.every_n * self.step_size) == 0 or (self.run_at_start and iteration == 1)

    def after_step(self) -> None:
        if self.is_due(self.trainer.global_step):
            self._fire()

    def after_epoch(self) -> None:
        trainer = self.trainer
        is_final_validation = self.evaluates and self.every_n and trainer.progress.is_last_round()
        if is_final_validation and not self.is_due(trainer.global_step):
            self._fire()

    def rehearse(self) -> None:
        if self.every_n:
            self._fire()

    def _fire(self) -> None:
        trainer = self.trainer
        outputs = trainer.comm_info.get("model_output_dict") or {}
        batch = trainer.comm_info.get("input_dict")
        self.every_n_impl(trainer, trainer.model, batch, outputs, outputs.get("loss"), trainer.global_step)
        if self.barrier_after_run:
            comm.synchronize()

    def every_n_impl(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        """The periodic work. `model` is `trainer.model`, and `iteration` is `trainer.global_step`."""
        raise NotImplementedError(f"{type(self).__name__} must define every_n_impl.")
