"""Follows the figure that chooses `model_best.pth`. Hooks put it in `comm_info`, by `report_metric` or by hand."""

import logging
import math
from typing import Any

from pimm.utils import comm
from pimm.utils.events import to_numbers

logger = logging.getLogger("pimm")

VALUE, NAME, HIGHER_IS_BETTER = "current_metric_value", "current_metric_name", "current_metric_higher_is_better"


class BestMetric:
    """A report is new if its value is another object than the last one's."""

    def __init__(self, info: dict[str, Any]) -> None:
        self.info = info
        #: False until `report` is used. A hook that sets `comm_info` by hand may do so on rank 0 alone.
        self.is_shared = False
        self._seen: Any = None
        self._resumed_name: str | None = None

    def report(self, name: str, value: float, higher_is_better: bool) -> None:
        self.is_shared = True
        self.info.update({NAME: name, VALUE: float(value), HIGHER_IS_BETTER: higher_is_better})

    def is_new(self) -> bool:
        return dict.get(self.info, VALUE) is not self._seen

    def share(self, best: float) -> tuple[bool, float]:
        """Give all ranks rank 0's report. Returns whether it is new, and rank 0's `best`."""
        is_new, report, best = comm.broadcast((self.is_new(), self.state_dict(), float(best)))
        self.info.update(report)
        self._seen = self.info.get(VALUE)
        return is_new, best

    def judge(self, best: float) -> float | None:
        """The reported value, if it beats `best`."""
        self._seen, name = self.info.get(VALUE), self.info.get(NAME)
        if self._seen is None or math.isnan(value := float(self._seen)):
            return None
        resumed, self._resumed_name = self._resumed_name, None
        if resumed not in (None, name):
            logger.info(f"The best checkpoint was chosen by {resumed}, and another figure has taken over.")
        elif best != -math.inf and not (value > best if self.info.get(HIGHER_IS_BETTER, True) else value < best):
            return None
        logger.info(f"Best {name or 'metric'} so far: {value:.4f}")
        return value

    def state_dict(self) -> dict[str, Any]:
        keys = [key for key in (VALUE, NAME, HIGHER_IS_BETTER) if key in self.info]
        return dict(zip(keys, to_numbers([self.info[key] for key in keys]), strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.info.update(state)
        self._seen, self._resumed_name = state.get(VALUE), state.get(NAME)
