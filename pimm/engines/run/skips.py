"""Checks and announces what `skip_steps` will do in a job."""

import logging
from collections.abc import Mapping
from typing import Any

from pimm.datasets.loading.skips import StepSet
from pimm.utils.errors import ConfigError, some

logger = logging.getLogger("pimm")


def check_in_time(skipped: StepSet, saved: Mapping[str, Any], step: int) -> None:
    """Refuse to skip a step that the checkpoint of `step`, with the metadata `saved`, has trained on."""
    earlier = StepSet(saved.get("skip_steps"))
    if late := skipped.through(step) - earlier.through(step):
        raise ConfigError(
            f"skip_steps comes too late for step {min(late)}, since this checkpoint is that of step {step}. "
            "Resume from an earlier one, with weight=<checkpoint> resume=True."
        )


def announce(skipped: StepSet, total_steps: int | None) -> None:
    if not skipped.ranges:
        return
    listed = [f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in skipped.ranges]
    logger.info(f"skip_steps passes over these steps: {some(listed, 20)}.")
    for steps in skipped.ranges:
        if total_steps is not None and steps[0] > total_steps:
            logger.warning(f"skip_steps names step {steps[0]}, and the run has only {total_steps}.")
            return
