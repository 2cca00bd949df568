"""Decides when to flush the logs, save and stop, so that all ranks do so after the same step.

The ranks vote about twice a second, at a step that they fixed in the vote before, so no other step waits for one.
"""

import math
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from pimm.utils import comm

_SYNC_SECONDS = 0.5
_MOST_STEPS_APART = 100


class SavePolicy(NamedTuple):
    """When to save, beside the end of each round. A hook sets it as `trainer.save_policy`."""

    save_freq: int | None = None
    every_n_steps: int | None = None
    every_n_minutes: float | None = None
    keep_last: int = 2


class Decision(NamedTuple):
    flush: bool = False
    save: bool = False
    #: The signal to stop on, or 0.
    stop: int = 0
    #: How many times longer the slowest rank's steps take than they would with their data at hand.
    data_slowdown: float = 1.0


class _Vote(NamedTuple):
    """The highest value of any rank wins."""

    signal: float
    save_is_due: float
    seconds_per_step: float
    data_slowdown: float


CARRY_ON = Decision()


class SyncSchedule:
    """When the ranks next vote. It decides, and never acts. `signal` and `data_slowdown` give this rank's view."""

    def __init__(
        self, signal: Callable[[], int], data_slowdown: Callable[[], float], clock: Callable[[], float] | None = None
    ) -> None:
        self._signal = signal
        self._data_slowdown = data_slowdown
        self._clock = clock or perf_counter
        self._is_alone = comm.get_world_size() == 1
        self._voted_at = -math.inf
        self._voted_step = 0
        self._next_step = 0.0
        self._saved_at = self._clock()

    def sync_next_step(self) -> None:
        """Vote at the next `poll`. All ranks call this together."""
        self._next_step = 0

    def note_save(self) -> None:
        """Restart the clock of `every_n_minutes`."""
        self._saved_at = self._clock()

    def poll(self, step: int, policy: SavePolicy) -> Decision:
        """What to do after `step`. All ranks call this after every step."""
        save = policy.every_n_steps is not None and step % policy.every_n_steps == 0
        if step < self._next_step and not (self._is_alone and self._cannot_wait(policy)):
            return Decision(save=True) if save else CARRY_ON
        vote = self._vote(step, policy)
        return Decision(True, save or bool(vote.save_is_due or vote.signal), int(vote.signal), vote.data_slowdown)

    def _cannot_wait(self, policy: SavePolicy) -> bool:
        now = self._clock()
        return now - self._voted_at >= _SYNC_SECONDS or bool(self._signal()) or self._save_is_due(now, policy)

    def _save_is_due(self, now: float, policy: SavePolicy) -> bool:
        return policy.every_n_minutes is not None and now - self._saved_at >= 60 * policy.every_n_minutes

    def _vote(self, step: int, policy: SavePolicy) -> _Vote:
        now = self._clock()
        steps = max(step - self._voted_step, 1)
        seconds_per_step = (now - self._voted_at) / steps
        ballot = _Vote(self._signal(), self._save_is_due(now, policy), seconds_per_step, self._data_slowdown())
        vote = _Vote(*comm.all_reduce(torch.tensor(ballot, dtype=torch.float64), "max").tolist())
        self._voted_at = now
        self._voted_step = step
        ahead = int(min(_SYNC_SECONDS / max(vote.seconds_per_step, 1e-9), 2 * steps, _MOST_STEPS_APART))
        self._next_step = math.inf if self._is_alone else step + ahead  # A lone rank goes by its clock.
        return vote
