"""Validates preference training."""

from typing import Any

from torch import nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.utils.errors import ConfigError

_OUTPUTS = ("loss", "reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
_SELECTING = _OUTPUTS[:3]


@HOOKS.register_module()
class PreferenceEvaluator(Evaluator):
    """After each round, logs the loss and the rewards of a `HuggingFaceDPO` on `data.val`, as means over the pairs.

    The tags are `val/loss`, `val/reward_chosen`, `val/reward_rejected`, their difference `val/reward_margin`, and
    `val/reward_accuracy`: the share of pairs whose chosen answer has the higher reward.

    Args:
        metric: "loss", "reward_accuracy" or "reward_margin", which chooses the best checkpoint.
        select_best: Whether this hook chooses it.
        is_ema: Whether the averaged weights are validated.
    """

    def __init__(self, metric: str = "loss", select_best: bool = True, is_ema: bool = False) -> None:
        if metric not in _SELECTING:
            raise ConfigError(f"metric={metric!r} must be one of {', '.join(_SELECTING)}.")
        self.metric = metric
        self.higher_is_better = metric != "loss"
        self.select_best = select_best
        self.is_ema = is_ema

    def validate(self) -> dict[str, float]:
        return {f"val/{name}": score.mean for name, score in self.scores(_score).items()}


def _score(model: nn.Module, batch: MicroBatch) -> dict[str, tuple[Any, Any]]:
    outputs = model(batch.data)
    if "reward_margin" not in outputs:
        raise ConfigError("PreferenceEvaluator needs the rewards of a HuggingFaceDPO. Use AnswerEvaluator.")
    return {name: (outputs[name], outputs["loss_count"]) for name in _OUTPUTS}
