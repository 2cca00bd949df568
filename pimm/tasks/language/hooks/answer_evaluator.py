"""Validates a language model: its loss, and how often it would give exactly the right answer."""

from typing import Any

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
    only the loss. `metric`, "loss" or "answer_accuracy", chooses the best checkpoint.
    """

    def __init__(self, metric: str = "loss", select_best: bool = True, is_ema: bool = False) -> None:
        if metric not in ("loss", "answer_accuracy"):
            raise ConfigError(f"metric={metric!r} must be 'loss' or 'answer_accuracy'.")
        self.metric, self.select_best, self.is_ema = metric, select_best, is_ema

    def validate(self) -> dict[str, float]:
        scores = self.scores(_score)
        figures = {"val/loss": scores["loss"].mean} if "loss" in scores else {}
        if "answers" in scores and scores["answers"].total:
            figures["val/answer_accuracy"] = scores["correct_answers"].total / scores["answers"].total
        if f"val/{self.metric}" not in figures:
            raise ConfigError(f"data.val gives no {self.metric}: it has no supervised token, or the model no count.")
        return figures


def _score(model: Any, batch: MicroBatch) -> dict[str, Any]:
    outputs = model(batch.data)
    return loss_of(outputs, batch) | {name: (outputs.get(name, 0), 1) for name in ("answers", "correct_answers")}
