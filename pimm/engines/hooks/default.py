"""The base of all hooks."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pimm.config import Config
    from pimm.engines.train import Trainer

PHASES = (
    "modify_config",
    "check_setup",
    "before_train",
    "before_epoch",
    "before_step",
    "after_backward",
    "after_step",
    "after_epoch",
    "after_train",
    "close",
)
STEP_PHASES = ("before_step", "after_backward", "after_step")

#: The keys of `comm_info` that hold the metric which chooses `model_best.pth`, as in Pointcept.
METRIC_VALUE = "current_metric_value"
METRIC_NAME = "current_metric_name"
HIGHER_IS_BETTER = "current_metric_higher_is_better"
METRIC_KEYS = (METRIC_VALUE, METRIC_NAME, HIGHER_IS_BETTER)


class HookBase:
    """Override the phases that you need. Hooks run in list order on every rank.

    A subclass need not call `super().__init__()`.
    """

    trainer: "Trainer"

    #: Keys the hook's saved state and its seeds. By default: its type, and its ordinal among hooks of that type.
    name: str | None = None
    #: False skips seeding before each call. A subclass does not inherit it, since it may draw where its base did not.
    draws_random: bool = True
    #: True if `state_dict` is the same on all ranks (or sharded by FSDP2), so that one copy is saved.
    shared_state: bool = False
    #: True if the hook calls `trainer.report_metric` to choose `model_best.pth`. Only one hook may.
    select_best: bool = False
    #: True if the hook evaluates the model on held-out data. Its time is then accounted as validation.
    evaluates: bool = False
    #: False if the hook's `after_backward` may be left out, as by a `run_step` that never calls it.
    needs_after_backward: bool = True

    def modify_config(self, cfg: "Config") -> None:
        """Edit the config before anything is built. May run again on its own output."""

    def check_setup(self) -> None:
        """Raise `ConfigError` if the hook cannot work. Everything is built, and the run's folder is not yet made."""

    def before_train(self) -> None:
        """The weights and the position are set. Runs again at each resume."""

    def before_epoch(self) -> None:
        """A round begins. Runs again when a part-done round is resumed."""

    def before_step(self) -> None:
        """The batch is in `trainer.comm_info["input_dict"]`, and may be edited or replaced.

        A hook that edits it, or reads it and draws random numbers, is called again for each further micro-batch.
        """

    def after_backward(self) -> None:
        """The whole step's gradient is there, unscaled and unclipped."""

    def after_step(self) -> None:
        """The update is done, and `trainer.global_step` counts it."""

    def after_epoch(self) -> None:
        """A round has ended. A resume does not repeat it, unless it extends a round that `max_iter` had cut short."""

    def after_train(self) -> None:
        """Training is complete, and every checkpoint is on disk."""

    def close(self) -> None:
        """Release what the hook holds. Always runs, also after an error or a signal."""

    def state_dict(self) -> dict[str, Any]:
        """What to save with each checkpoint: tensors, NumPy values and plain containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. Called after `before_train`."""

    def rehearse(self) -> None:
        """For `pimm check`: do now, once, the periodic work that is only due later. Called after a step."""


def overrides(hook: HookBase, method: str) -> bool:
    """Whether the hook has its own version of one of `HookBase`'s methods."""
    return getattr(getattr(hook, method), "__func__", None) is not getattr(HookBase, method)
