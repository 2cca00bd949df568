"""The base of the hooks that work on held-out data, after each round or every few steps."""

from pimm.engines.hooks.default import HookBase
from pimm.utils.errors import ConfigError


class Periodic(HookBase):
    """Calls `run` after each round or, with `every_n_steps`, at those steps and the last instead."""

    evaluates = True
    every_n_steps = 0

    def set_period(self, every_n_steps: int) -> None:
        if every_n_steps < 0:
            raise ConfigError(f"every_n_steps={every_n_steps} must be at least 0, which means after each round.")
        self.every_n_steps = every_n_steps

    def run(self, when: str) -> None:
        """The periodic work. All ranks call this together. `when` is for the log."""
        raise NotImplementedError

    def after_step(self) -> None:
        if self.every_n_steps and self.trainer.global_step % self.every_n_steps == 0:
            self.run(f"step {self.trainer.global_step}")

    def after_epoch(self) -> None:
        trainer = self.trainer
        if not self.every_n_steps:
            self.run(f"{trainer.epoch + 1}/{trainer.max_epoch or '?'}")
        elif trainer.progress.is_last_round() and trainer.global_step % self.every_n_steps:
            self.run(f"step {trainer.global_step}")

    def rehearse(self) -> None:
        if self.every_n_steps:
            self.run(f"step {self.trainer.global_step}")
