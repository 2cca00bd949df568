"""Puts a validation off until the next job, so that the training before it can be saved first.

That happens when a signal asks the job to stop, and when the validation fails. The checkpoint names the hooks that are
still owed their call, and the job that resumes makes those calls first.
"""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from pimm.engines.hooks.default import HookBase, overrides
from pimm.engines.loop.comm_info import CommInfo, MetricPending
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import CheckpointError, NonFiniteError

logger = logging.getLogger("pimm")

# How long a rank whose validation has failed waits for the others to fail too, so that they can save together.
_PATIENCE_SECONDS = 10


class Postponed(BaseException):
    """Leaves a hook's validation, since the job is about to stop. A hook's `except Exception` lets it pass."""


class HookCall(Protocol):
    @property
    def hook(self) -> HookBase: ...

    @property
    def identity(self) -> str: ...

    @property
    def phase(self) -> str: ...


class PostponedHooks:
    """The hooks that are owed a call of `after_step` or `after_epoch`."""

    def __init__(self, info: CommInfo) -> None:
        self._info = info
        self._owed: dict[str, list[str]] = {}
        self._token = comm.shared_random_seed()
        #: Whether this job has put anything off, and so must save and end.
        self.ends_job = False
        #: The error with which it then ends, unless a signal is the reason.
        self.failure: Exception | None = None
        #: The hooks that have been seen to validate, although they do not say so.
        self.seen_validating: set[str] = set()

    def may_postpone(self, call: HookCall) -> bool:
        """Whether the call can be broken off, and be made again from its start by the next job."""
        if call.phase not in ("after_step", "after_epoch"):
            return False
        if is_builtin(type(call.hook)):
            return True
        return call.hook.evaluates and not overrides(call.hook, "state_dict")

    def put_off(self, calls: Sequence[HookCall], reason: BaseException, step: int) -> None:
        """Owe these calls, of which the first has ended for `reason`. Any other error is raised again."""
        call = calls[0]
        if isinstance(reason, Exception):
            if not self._is_failed_validation(call, reason, step):
                raise reason
            self.failure = reason
        self.ends_job = True
        if isinstance(reason, Postponed) and call.phase == "after_step" and not call.hook.evaluates:
            logger.info(f"{call.identity} is not run at step {step}, since the job is stopping.")
            return  # It draws from the step's batch, which the next job does not have.
        self._owed.setdefault(call.phase, []).extend(call.identity for call in calls)
        self._info.is_metric_pending = True
        if not isinstance(reason, MetricPending):
            logger.info(f"Training is saved first. The next job begins with {call.identity}, at step {step}.")

    def _is_failed_validation(self, call: HookCall, error: Exception, step: int) -> bool:
        if self.failure is not None or isinstance(error, NonFiniteError | CheckpointError):
            return False
        if not call.hook.evaluates and call.identity not in self.seen_validating:
            return False
        return comm.all_arrive(f"failed validation {self._token} {call.identity} {step}", _PATIENCE_SECONDS)

    def is_owed(self, phase: str) -> bool:
        return phase in self._owed

    def take(self, phase: str) -> list[str]:
        """The identities of the hooks that are owed this phase. They no longer are."""
        return self._owed.pop(phase, [])

    def state_dict(self) -> dict[str, Any]:
        return dict(self._owed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._owed = dict(state)
