"""The hooks that say how weights are loaded and when checkpoints are saved. The trainer does both."""

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.sync import SavePolicy
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class CheckpointLoader(HookBase):
    """Rewrites the keys of `weight` before they are loaded.

    Args:
        keywords: The text to replace, once in each key. A key is read as if it began with `module.`.
        replacement: What takes its place. None leaves the keys alone.
        strict: True demands that all keys match, in both directions.
    """

    draws_random = False

    def __init__(self, keywords: str = "", replacement: str | None = None, strict: bool = False) -> None:
        self.keywords = keywords
        self.replacement = replacement
        self.strict = strict

    def check_setup(self) -> None:
        self.trainer.weight_rules.append((self.keywords, self.replacement, self.strict))


@HOOKS.register_module()
class CheckpointSaver(HookBase):
    """Says when to save checkpoints: after each round, and at these intervals. The best one is always kept.

    Args:
        save_freq: Keeps every so-manyth round for good, as `epoch_<N>.pth`.
        every_n_steps: Also saves at this interval of steps.
        every_n_minutes: Also saves at this interval of time.
        keep_last: How many of the newest saves stay.
        evaluator_every_n_steps: The particle-imaging-models toolkit's name for `every_n_steps`.
    """

    draws_random = False

    def __init__(
        self,
        save_freq: int | None = None,
        every_n_steps: int | None = None,
        every_n_minutes: float | None = None,
        keep_last: int = 2,
        evaluator_every_n_steps: int | None = None,
    ) -> None:
        if evaluator_every_n_steps:
            if every_n_steps not in (None, evaluator_every_n_steps):
                raise ConfigError("every_n_steps and evaluator_every_n_steps are synonyms. Set one of them only.")
            every_n_steps = evaluator_every_n_steps
        self.policy = SavePolicy(save_freq, every_n_steps, every_n_minutes, keep_last)
        for name, value in self.policy._asdict().items():
            if value is not None and not value > 0:
                raise ConfigError(
                    f"{name}={value} must be above 0" + ("." if name == "keep_last" else ", or None for never.")
                )

    def check_setup(self) -> None:
        if self.trainer.save_policy is not None:
            raise ConfigError("another hook already saves checkpoints. One CheckpointSaver takes all the intervals.")
        self.trainer.save_policy = self.policy
