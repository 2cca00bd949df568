"""Follows the metric that chooses `model_best.pth`. Hooks put it in `comm_info`, by `report_metric` or by hand."""

import logging
import math
from typing import Any

from pimm.engines.hooks.default import HIGHER_IS_BETTER, METRIC_KEYS, METRIC_NAME, METRIC_VALUE
from pimm.engines.loop.comm_info import CommInfo
from pimm.evaluation.direction import known_direction, sounds_like_an_error
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import to_numbers

logger = logging.getLogger("pimm")


class BestMetric:
    """The metric that selects, its direction and its best value. Reports are numbered, and each is judged once."""

    def __init__(self, info: CommInfo) -> None:
        self._info = info
        #: The best so far. -inf until there is one, whatever the direction.
        self.value = -math.inf
        #: The step after which it was reached.
        self.step: int | None = None
        #: False until `report` is used. A hook that sets `comm_info` by hand may do so on rank 0 alone.
        self.is_shared = False
        #: Whether this job has judged any report.
        self.has_judged = False
        self._judged_reports = 0
        self._best_name: str | None = None

    @property
    def name(self) -> str | None:
        return dict.get(self._info, METRIC_NAME)

    @property
    def latest(self) -> float | None:
        value = dict.get(self._info, METRIC_VALUE)
        return None if value is None else float(value)

    @property
    def higher_is_better(self) -> bool:
        return dict.get(self._info, HIGHER_IS_BETTER, True)

    def report(self, name: str, value: float, higher_is_better: bool | None) -> None:
        if higher_is_better is None:
            higher_is_better = _direction_of(name)
        self.is_shared = True
        self._info.update({METRIC_NAME: name, METRIC_VALUE: float(value), HIGHER_IS_BETTER: higher_is_better})

    def has_new_report(self) -> bool:
        return self._info.metric_reports != self._judged_reports

    def share(self) -> None:
        """Give all ranks rank 0's report and best value. All ranks call this together."""
        state, self.value = comm.broadcast((self.state_dict(), float(self.value)))
        self.load_state_dict(state)

    def judge(self, step: int) -> bool:
        """Take in the new report, of the weights after `step`. Returns whether it is the best so far."""
        self._judged_reports = self._info.metric_reports
        self.has_judged = True
        value = self.latest
        if value is None or math.isnan(value):
            return False
        if self._best_name not in (None, self.name):
            logger.info(f"The best checkpoint was chosen by {self._best_name}, and another metric has taken over.")
        elif not self._beats_best(value):
            return False
        self.value = value
        self.step = step
        self._best_name = self.name
        logger.info(f"Best {self.name or 'metric'} so far: {value:.4f}")
        return True

    def _beats_best(self, value: float) -> bool:
        if self.value == -math.inf:
            return True
        return value > self.value if self.higher_is_better else value < self.value

    def state_dict(self) -> dict[str, Any]:
        keys = [key for key in METRIC_KEYS if key in self._info]
        report = dict(zip(keys, to_numbers([dict.get(self._info, key) for key in keys]), strict=True))
        numbers = {"reports": self._info.metric_reports, "judged_reports": self._judged_reports}
        return report | numbers | {"best_name": self._best_name, "best_step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        dict.update(self._info, {key: state[key] for key in METRIC_KEYS if key in state})
        self._info.metric_reports = state.get("reports", 0)
        self._judged_reports = state.get("judged_reports", 0)
        self.step = state.get("best_step")
        self._best_name = state.get("best_name", state.get(METRIC_NAME))


def _direction_of(name: str) -> bool:
    """Higher is better by default, as in Pointcept. Where the name speaks against that, the caller must say."""
    if (is_higher_better := known_direction(name)) is not None:
        return is_higher_better
    if sounds_like_an_error(name):
        raise ConfigError(f"Is a higher or a lower {name!r} better? Pass higher_is_better to report_metric.")
    return True
