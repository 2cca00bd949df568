"""The base of the hooks that score `data.val` after each round."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.default import HookBase
from pimm.evaluation.loop import Score, evaluate
from pimm.utils.errors import ConfigError


class Evaluator(HookBase):
    """A subclass defines `validate`, usually through `scores`, and names the `metric` that chooses the best."""

    evaluates = True
    #: The figure `val/<metric>` chooses `model_best.pth`.
    metric = "loss"
    is_ema: bool | None = False
    #: Autocast where the config's `eval_amp` is None. None is as in training.
    amp: bool | None = None

    def check_setup(self) -> None:
        if not self.trainer.cfg.evaluate:
            self.select_best = False
        elif self.trainer.val_loader is None:
            raise ConfigError("it needs data.val, and there is no data.val to evaluate. Add it, or set evaluate=False.")
        else:
            self.trainer.wants_ema(self.is_ema)

    def after_epoch(self) -> None:
        self.publish(f"{self.trainer.epoch + 1}/{self.trainer.max_epoch or '?'}")

    def publish(self, when: str) -> None:
        """Validate, log the figures, and offer the one that chooses the best."""
        trainer = self.trainer
        if not trainer.cfg.evaluate:
            return
        values = self.validate()
        trainer.log(values)
        for line in self.describe(when, values):
            trainer.logger.info(line)
        if self.select_best:
            trainer.report_metric(self.metric, values[f"val/{self.metric}"], higher_is_better=self.metric != "loss")

    def describe(self, when: str, values: Mapping[str, float]) -> list[str]:
        """The lines for the log."""
        return [f"Val: [{when}] " + " ".join(f"{tag}: {value:.4f}" for tag, value in values.items())]

    def validate(self) -> dict[str, float]:
        """One pass over the held-out data, and its figures by tag. All ranks call this, and all get the result."""
        raise NotImplementedError

    def scores(self, scorer: Callable[[Any, MicroBatch], Any], loader: Any = None) -> dict[str, Score]:
        """Sum `scorer(model, batch)`, which gives (value, weight) by name, over `loader` or else over `data.val`."""
        trainer = self.trainer
        with trainer.evaluating(trainer.wants_ema(self.is_ema), self.amp) as model:
            return evaluate(trainer.val_loader if loader is None else loader, partial(scorer, model), trainer.parallel)
