"""Validates a language model: its loss, and how often it would give exactly the right answer."""

from typing import Any

from torch import nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.evaluation.loop import loss_of
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class AnswerEvaluator(Evaluator):
    """After each round, logs `val/loss` per supervised token and `val/answer_accuracy` on `data.val`.

    A sample is right if every supervised token is the model's first choice, which is when greedy decoding would give
    the answer and stop. The model counts those in its outputs `answers` and `correct_answers`; without them there is
    only the loss.

    Args:
        metric: "loss" or "answer_accuracy", which chooses the best checkpoint.
        select_best: Whether this hook chooses it.
        is_ema: Whether the averaged weights are validated.
    """

    def __init__(self, metric: str = "loss", select_best: bool = True, is_ema: bool = False) -> None:
        if metric not in ("loss", "answer_accuracy"):
            raise ConfigError(f"metric={metric!r} must be 'loss' or 'answer_accuracy'.")
        self.metric = metric
        self.higher_is_better = metric != "loss"
        self.select_best = select_best
        self.is_ema = is_ema

    def validate(self) -> dict[str, float]:
        scores = self.scores(_score)
        metrics = {}
        if "loss" in scores:
            metrics["val/loss"] = scores["loss"].mean
        if "answers" in scores and scores["answers"].total:
            metrics["val/answer_accuracy"] = scores["correct_answers"].total / scores["answers"].total
        if f"val/{self.metric}" not in metrics:
            raise ConfigError(f"data.val gives no {self.metric}: it has no supervised token, or the model no count.")
        return metrics


def _score(model: nn.Module, batch: MicroBatch) -> dict[str, tuple[Any, Any]]:
    outputs = model(batch.data)
    counts = {name: (outputs.get(name, 0), 1) for name in ("answers", "correct_answers")}
    return loss_of(outputs, batch) | counts
