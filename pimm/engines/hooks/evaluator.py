"""The base of the hooks that score `data.val`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.periodic import Periodic
from pimm.evaluation.direction import known_direction
from pimm.evaluation.loop import Score, evaluate
from pimm.utils.errors import ConfigError, some


class Evaluator(Periodic):
    """A subclass defines `validate`, usually through `scores`, and names the `metric` that chooses the best."""

    #: `val/<metric>` chooses `model_best.pth`, if `select_best` is True.
    metric = "loss"
    #: The metric's direction. It must be given, unless the metric is one of pimm's.
    higher_is_better: bool | None = None
    #: Whether it scores the averaged weights. None does so if there are any.
    is_ema: bool | None = False
    #: Autocast where the config's `eval_amp` is None. None is as in training.
    amp: bool | None = None

    def check_setup(self) -> None:
        if not self.trainer.cfg.evaluate:
            self.select_best = False
            return
        if self.trainer.val_loader is None:
            raise ConfigError("it needs data.val, and there is no data.val to evaluate. Add it, or set evaluate=False.")
        self.trainer.wants_ema(self.is_ema)
        if self.select_best:
            self.direction()

    def direction(self) -> bool:
        """Whether a higher value of the metric is better."""
        is_higher = known_direction(self.metric) if self.higher_is_better is None else self.higher_is_better
        if is_higher is None:
            raise ConfigError(
                f"whether a higher or a lower {self.metric!r} is better is not known. "
                f"Set higher_is_better = True or False in {type(self).__name__}."
            )
        return is_higher

    def run(self, when: str) -> None:
        self.publish(when)

    def publish(self, when: str) -> None:
        """Validate, log the metrics, and offer the one that chooses the best."""
        trainer = self.trainer
        if not trainer.cfg.evaluate:
            return
        values = self.validate()
        trainer.log(values)
        for line in self.describe(when, values):
            trainer.logger.info(line)
        if not self.select_best:
            return
        tag = f"val/{self.metric}"
        if tag not in values:
            raise ConfigError(f"{type(self).__name__} selects on {tag!r}, and validate gave {some(list(values), 8)}.")
        trainer.report_metric(self.metric, values[tag], self.direction())

    def describe(self, when: str, values: Mapping[str, float]) -> list[str]:
        """The lines for the log."""
        return [f"Val: [{when}] " + " ".join(f"{tag}: {value:.4f}" for tag, value in values.items())]

    def validate(self) -> dict[str, float]:
        """One pass over the held-out data, and its metrics by tag. All ranks call this, and all get the result."""
        raise NotImplementedError

    def scores(
        self, scorer: Callable[[nn.Module, MicroBatch], Any], loader: Iterable[Any] | None = None
    ) -> dict[str, Score]:
        """Sum `scorer(model, batch)` over `loader`, or else over `data.val`.

        The batch's content is `batch.data`, on the device. The scorer returns (value, weight) by name, and each name's
        `Score` has the weighted `mean`.
        """
        trainer = self.trainer
        if loader is None:
            loader = trainer.val_loader
        with trainer.evaluating(trainer.wants_ema(self.is_ema), self.amp) as model:
            return evaluate(loader, partial(scorer, model), trainer.parallel)
