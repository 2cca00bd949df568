"""Validation of instance segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from pimm.config import Config
from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.evaluation.loop import loss_of
from pimm.tasks.points.instances.precision import ClassPrecision, Matches, mean_precision, precision_by_class
from pimm.tasks.points.instances.scoring import (
    InstanceScorer,
    ask_for_inverse,
    on_original_points,
    proposals_of,
    table_lines,
)
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class InsSegEvaluator(Evaluator):
    """Logs ScanNet's `val/mAP`, `val/AP50` and `val/AP25`, one cloud at a time. `AP50` chooses the best weights.

    Args:
        segment_ignore_index: The classes that have no instances.
        instance_ignore_index: The id of a point that belongs to none.
        min_points: Smaller predictions are dropped, and smaller true instances need not be found.
        every_n_steps: Validates at these steps and the last. With 0, after each round.
        select_best: With False, the score does not choose `model_best.pth`.
        is_ema: Uses the averaged weights.
    """

    metric = "AP50"
    higher_is_better = True
    amp = False

    def __init__(
        self,
        segment_ignore_index: Sequence[int] = (-1,),
        instance_ignore_index: int = -1,
        min_points: int = 100,
        every_n_steps: int = 0,
        select_best: bool = True,
        is_ema: bool = False,
    ) -> None:
        self.set_period(every_n_steps)
        self.select_best = select_best
        self.is_ema = is_ema
        self.scorer = InstanceScorer(segment_ignore_index, instance_ignore_index, min_points)
        self._rows: list[ClassPrecision] = []

    def modify_config(self, cfg: Config) -> None:
        ask_for_inverse(cfg.data.get("val"))

    def check_setup(self) -> None:
        super().check_setup()
        if self.trainer.cfg.evaluate:
            self._loader = self.trainer.build_eval_loader("val", 1)

    def validate(self) -> dict[str, float]:
        matches: list[Matches] = []

        def score(model: nn.Module, batch: MicroBatch) -> dict[str, Any]:
            outputs = model(dict(batch.data))
            if batch.samples:
                matches.extend(self.scorer.match(on_original_points(proposals_of(outputs), batch.data), batch.data))
            return loss_of(outputs, batch)

        scores = self.scores(score, self._loader)
        parts = self.trainer.parallel.data.all_gather(matches)
        self._rows = precision_by_class([match for part in parts for match in part])
        if not self._rows:
            raise ConfigError(f"data.val has no instance with min_points={self.scorer.min_points} points or more.")
        metrics = {name: score.mean for name, score in scores.items()} | mean_precision(self._rows)
        return {f"val/{name}": value for name, value in metrics.items()}

    def describe(self, when: str, values: Mapping[str, float]) -> list[str]:
        return [*super().describe(when, values), *table_lines(self._rows, self.trainer.cfg.data.get("names"))]
