"""What happens between steps: the device is read, logs are averaged, and the ranks agree to save or to stop.

They meet about twice a second, at step numbers that they fix at the meeting before, so no step waits for a vote.
"""

import logging
import math
import signal
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from pimm.engines import account
from pimm.engines.signals import Stopped
from pimm.engines.step import SKIPPED_TAG
from pimm.utils import comm

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase

logger = logging.getLogger("pimm")

_MEETING_SECONDS = 0.5
_MOST_STEPS_APART = 100
_RECORD_SECONDS = 10
_SLOWDOWN_WORTH_A_WORD = 1.6


class Meetings:
    def __init__(self, trainer: "TrainerBase") -> None:
        self.trainer, self.job = trainer, trainer.job
        self._met = (-math.inf, 0)  # The time and the step of the last meeting. The first follows the first step.
        self._next_meeting = 0
        self._recorded_at = -math.inf
        self._has_advised = False

    def after_step(self) -> None:
        trainer, number, clock_is_due = self.trainer, 0, False
        if trainer.is_distributed:
            if trainer.global_step >= self._next_meeting:
                number, clock_is_due = self._meet()
        elif self.job.signals.number or trainer.lane.current[1] - self._met[0] >= _MEETING_SECONDS:
            number, clock_is_due = self._meet()
        elif self.job.checkpoints.goes_by_clock:
            clock_is_due = self.job.checkpoints.clock_is_due()
        self.job.checkpoints.after_step(clock_is_due)
        if number:
            self._stop(number)

    def after_epoch(self) -> None:
        trainer = self.trainer
        number, _ = self._meet()
        trainer.log(
            trainer.counters.tags() | ({SKIPPED_TAG: trainer.stepper.skipped} if trainer.stepper.skipped else {})
        )
        self.job.checkpoints.after_epoch()
        if number:
            self._stop(number)

    def meet_soon(self) -> None:
        """Meet after this step. All ranks call this together."""
        self._next_meeting = 0

    def _meet(self) -> tuple[int, bool]:
        """Returns the signal that any rank has received, and whether a save is due by any rank's clock."""
        trainer = self.trainer
        self.settle()
        now, (then, since) = perf_counter(), self._met
        steps = max(trainer.global_step - since, 1)
        notes = [self.job.signals.number, self.job.checkpoints.clock_is_due(), (now - then) / steps]
        notes.append(account.slowdown_by_data(trainer.watchdog.timings))
        if trainer.is_distributed:
            notes = comm.all_reduce(torch.tensor(notes, dtype=torch.float64), "max").tolist()
        self._met = (now, trainer.global_step)
        self._next_meeting = trainer.global_step + int(
            min(_MEETING_SECONDS / max(notes[2], 1e-9), 2 * steps, _MOST_STEPS_APART)
        )
        if notes[3] >= _SLOWDOWN_WORTH_A_WORD and not self._has_advised and trainer.is_main:
            self._has_advised = True
            logger.warning(
                f"{1 - 1 / notes[3]:.0%} of the time goes on waiting for data. {trainer.feed.remedy(notes[3])}"
            )
        if trainer.is_main and now - self._recorded_at >= _RECORD_SECONDS:
            self._recorded_at = now
            self.job.record("running")
        return int(notes[0]), bool(notes[1])

    def settle(self) -> None:
        """Bring everything that was put off up to date, or raise what it hid. All ranks call this together."""
        trainer = self.trainer
        trainer.stepper.check()
        trainer.storage.settle()
        trainer.logs.flush()
        trainer.counters.add(trainer.feed.events)
        trainer.feed.events.clear()
        if comm.any_rank(bool(trainer.counters.pending)):
            trainer.counters.settle()
        if hasattr(self.job, "checkpoints"):
            self.job.checkpoints.saver.check()

    def _stop(self, number: int) -> None:
        self.job.checkpoints.save()
        self.job.wait()
        logger.info(f"Stopped by {signal.Signals(number).name} after step {self.trainer.global_step}, which is saved.")
        raise Stopped(number)
