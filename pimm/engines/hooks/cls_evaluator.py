"""Validation of a classifier."""

from typing import Any

import torch
from torch import nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.evaluation.class_counts import class_counts, summarize
from pimm.evaluation.loop import loss_of
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class ClsEvaluator(Evaluator):
    """Scores `cls_logits` against `category` after each round, counting every sample once.

    `allAcc` chooses the best weights, unless `select_best` is False. `is_ema` scores the averaged weights.
    """

    metric = "allAcc"
    amp = False

    def __init__(self, select_best: bool = True, is_ema: bool = False) -> None:
        self.select_best = select_best
        self.is_ema = is_ema

    def validate(self) -> dict[str, float]:
        return {f"val/{name}": value for name, value in self.evaluate().items()}

    def evaluate(self) -> dict[str, float]:
        """`loss`, `mIoU`, `mAcc` and `allAcc` over all of `data.val`. All ranks call this together."""
        scores = self.scores(self._score)
        if "counts" not in scores:
            raise ConfigError("data.val gave no batch.")
        metrics = {}
        if "loss" in scores:
            metrics["loss"] = scores["loss"].mean
        counts = torch.as_tensor(scores["counts"].total).long()
        return metrics | summarize(counts, self.trainer.cfg.data.get("ignore_index", -1))

    def _score(self, model: nn.Module, batch: MicroBatch) -> dict[str, Any]:
        outputs = model(batch.data)
        if "cls_logits" not in outputs or "category" not in batch.data:
            raise KeyError("ClsEvaluator needs 'cls_logits' from the model and 'category' in the batch.")
        logits = outputs["cls_logits"]
        data = self.trainer.cfg.data
        classes = data.get("num_classes") or logits.shape[1]
        counts = class_counts(logits.argmax(1), batch.data["category"], classes, data.get("ignore_index", -1))
        return loss_of(outputs, batch) | {"counts": (counts, 1)}
