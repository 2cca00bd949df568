"""Ends a run that has stopped improving."""

import math
from typing import Any

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError

_VALUE = "current_metric_value"


@HOOKS.register_module()
class EarlyStopping(HookBase):
    """Ends training normally after `patience` evaluations in a row that beat the best by no more than `min_delta`.

    It watches the figure that chooses `model_best.pth`, and must come after the hook that reports it.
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
        self._seen: Any = None

    def check_setup(self) -> None:
        hooks = self.trainer.hooks
        place = next(place for place, hook in enumerate(hooks) if hook is self)
        if late := [type(hook).__name__ for hook in hooks[place:] if hook.select_best is True]:
            raise ConfigError(f"it must come after {late[0]}, whose figure it watches. Move it down the list.")
        # A hook of the user's may set the figure without saying so.
        if not any(hook.select_best is True or not is_builtin(type(hook)) for hook in hooks[:place]):
            raise ConfigError("no hook before it reports a figure. It needs an evaluator with select_best=True.")

    def before_epoch(self) -> None:
        # Between rounds the ranks exchange the figure, which makes a new object of an old report.
        self._seen = self.trainer.comm_info.get(_VALUE)

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.comm_info.get(_VALUE) is not self._seen and (
            trainer.metric_is_shared or not trainer.parallel.is_distributed
        ):
            self._judge(self._take())

    def after_epoch(self) -> None:
        # An evaluator that sets `comm_info` by hand may do so on rank 0 alone.
        self._judge(comm.broadcast(self._take()))

    def _take(self) -> float | None:
        """The figure, if it is new, signed so that higher is better."""
        info = self.trainer.comm_info
        if info.get(_VALUE) is self._seen or info.get(_VALUE) is None:
            return None
        # A new object, so that the next report is told from this one even if it hands in the same number.
        self._seen = info[_VALUE] = float(repr(float(info[_VALUE])))
        return self._seen if info.get("current_metric_higher_is_better", True) else -self._seen

    def _judge(self, figure: float | None) -> None:
        if figure is None:
            return
        if figure > self.best + self.min_delta:
            self.best, self.misses = figure, 0
            return
        self.misses += 1
        if self.misses >= self.patience and self.trainer.stop_reason is None:
            name = self.trainer.comm_info.get("current_metric_name", "the figure")
            self.trainer.request_stop(f"EarlyStopping: {name} has not improved in {self.misses} evaluations")

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.misses = state["best"], state["misses"]
