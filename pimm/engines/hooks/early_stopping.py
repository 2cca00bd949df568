"""Ends a run that has stopped improving."""

import math
from typing import Any

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import METRIC_VALUE, HookBase
from pimm.engines.hooks.evaluator import Evaluator
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class EarlyStopping(HookBase):
    """Ends training normally once the metric that chooses `model_best.pth` has stopped improving.

    It must come after the hook that reports the metric.

    Args:
        patience: The number of validations in a row without an improvement.
        min_delta: A gain of no more than this is no improvement.
    """

    draws_random = False
    shared_state = True

    def __init__(self, patience: int = 5, min_delta: float = 0.0) -> None:
        if patience < 1:
            raise ConfigError(f"patience={patience} must be at least 1.")
        if min_delta < 0:
            raise ConfigError(f"min_delta={min_delta} must be at least 0.")
        self.patience = patience
        self.min_delta = min_delta
        self.best = -math.inf  # Negated where lower is better.
        self.misses = 0
        self._seen_reports = 0

    def check_setup(self) -> None:
        hooks = self.trainer.hooks
        place = next(place for place, hook in enumerate(hooks) if hook is self)
        if late := [type(hook).__name__ for hook in hooks[place:] if hook.select_best is True]:
            raise ConfigError(f"it must come after {late[0]}, whose metric it watches. Move it down the list.")
        if not any(map(_may_report, hooks[:place])):
            raise ConfigError("no hook before it reports a metric. It needs an evaluator with select_best=True.")

    def after_step(self) -> None:
        trainer = self.trainer
        value = self._take() if trainer.metric_is_shared or not trainer.is_distributed else None
        self._judge(value)

    def after_epoch(self) -> None:
        # An evaluator that sets `comm_info` by hand may do so on rank 0 alone.
        value, self._seen_reports = comm.broadcast((self._take(), self._seen_reports))
        self._judge(value)
        if self._seen_reports == 0 and self.trainer.progress.is_last_round():
            self.trainer.logger.warning("EarlyStopping had no effect, since no hook ever reported a metric.")

    def _take(self) -> float | None:
        """The metric, if it has been reported anew, signed so that higher is better."""
        info = self.trainer.comm_info
        value = info.get(METRIC_VALUE)
        if value is None or info.metric_reports == self._seen_reports:
            return None
        self._seen_reports = info.metric_reports
        return float(value) if self.trainer.best.higher_is_better else -float(value)

    def _judge(self, value: float | None) -> None:
        if value is None:
            return
        if value > self.best + self.min_delta:
            self.best = value
            self.misses = 0
            return
        self.misses += 1
        if self.misses >= self.patience and self.trainer.stop_reason is None:
            name = self.trainer.best.name or "the metric"
            self.trainer.request_stop(f"EarlyStopping: {name} has not improved in {self.misses} evaluations")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self.misses = state["misses"]
        self._seen_reports = state.get("seen_reports", 0)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses, "seen_reports": self._seen_reports}


def _may_report(hook: HookBase) -> bool:
    """A hook of the user's may set the metric without saying so. An `Evaluator` that leaves it to its base does not."""
    if hook.select_best is True:
        return True
    if isinstance(hook, Evaluator):
        methods = ("after_step", "after_epoch", "run", "publish")
        return any(not is_builtin(getattr(type(hook), method)) for method in methods)
    return not is_builtin(type(hook))
