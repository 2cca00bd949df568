"""Decides, after all hooks of a phase, whether to save, and gathers the state of the run."""

import logging
import math
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pimm.checkpoint.format import FORMAT_VERSION, decode, digest, encode
from pimm.checkpoint.saver import BackgroundSaver
from pimm.checkpoint.store import BEST, CheckpointStore
from pimm.engines.calls import overrides
from pimm.utils import comm
from pimm.utils.errors import CheckpointError

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase

logger = logging.getLogger("pimm")

METRIC_KEYS = ("current_metric_value", "current_metric_name", "current_metric_higher_is_better")


class SavePolicy(NamedTuple):
    """When to save. A hook turns saving on by setting `trainer.save_policy`."""

    save_freq: int | None = None
    every_n_steps: int | None = None
    every_n_minutes: float | None = None
    keep_last: int = 2


class Checkpointer:
    def __init__(self, trainer: "TrainerBase", folder: Path) -> None:
        self.trainer = trainer
        self.saver = BackgroundSaver(CheckpointStore(folder / "model"), trainer.watchdog, trainer.is_sharded)
        self.seen_metric: Any = trainer.comm_info.get("current_metric_value")
        self._resumed_name = trainer.comm_info.get("current_metric_name")
        self.saved_position: tuple[int, int, bool] | None = None
        self.goes_by_clock = bool(trainer.save_policy and trainer.save_policy.every_n_minutes)
        self._saved_at = monotonic()

    def clock_is_due(self) -> bool:
        """By this rank's clock. The ranks compare notes before they act on it."""
        minutes = self.trainer.save_policy and self.trainer.save_policy.every_n_minutes
        return bool(minutes) and monotonic() - self._saved_at >= 60 * (minutes or 0)

    def after_step(self, clock_is_due: bool) -> None:
        trainer, policy = self.trainer, self.trainer.save_policy
        is_due = policy and (clock_is_due or (policy.every_n_steps and trainer.global_step % policy.every_n_steps == 0))
        if trainer.comm_info.get("current_metric_value") is not self.seen_metric and self._improved() and policy:
            # A hook that sets `comm_info` by hand may do so on rank 0 alone, where nothing collective can follow.
            if trainer.metric_is_shared or not trainer.is_distributed or trainer.is_sharded:
                return self.save([BEST])
            self.saver.save(self._weights(), None, [BEST], policy.keep_last)
        if is_due:
            self.save()

    def after_epoch(self) -> None:
        trainer, policy, info = self.trainer, self.trainer.save_policy, self.trainer.comm_info
        is_new = info.get("current_metric_value") is not self.seen_metric
        if trainer.is_distributed:  # Rank 0 has the last word.
            metric = {key: _host(info[key]) for key in METRIC_KEYS if key in info}
            is_new, metric, trainer.best_metric_value = comm.broadcast(
                (is_new, metric, _host(trainer.best_metric_value))
            )
            info.update(metric)
            self.seen_metric = info.get("current_metric_value")
        names = [BEST] if is_new and self._improved() else []
        if policy is not None:
            if policy.save_freq and trainer.start_iter == 0 and trainer.rounds_done % policy.save_freq == 0:
                names.append(f"epoch_{trainer.rounds_done}")
            self.save(names)

    def _improved(self) -> bool:
        trainer, info = self.trainer, self.trainer.comm_info
        self.seen_metric = info.get("current_metric_value")
        if self.seen_metric is None:
            return False
        resumed, self._resumed_name = self._resumed_name, None
        if resumed not in (None, info.get("current_metric_name")):
            logger.info(f"The best checkpoint was chosen by {resumed}, and another figure has taken over.")
            trainer.best_metric_value = -math.inf
        value, best = float(self.seen_metric), trainer.best_metric_value
        is_better = value > best if info.get("current_metric_higher_is_better", True) else value < best
        if math.isnan(value) or not (is_better or best == -math.inf):
            return False
        trainer.best_metric_value = value
        logger.info(f"Best {info.get('current_metric_name', 'metric')} so far: {value:.4f}")
        return True

    def save(self, names: list[str] | None = None) -> None:
        """Start a checkpoint of the run as it stands. All ranks call this together."""
        trainer = self.trainer
        position = (trainer.global_step, trainer.rounds_done, trainer.round_is_closed)
        if position == self.saved_position and not names:
            return
        outer = trainer.lane.current[0]
        trainer.lane.switch("saving")
        trainer.meetings.settle()
        state = self.state()
        marks = trainer.logs.dispatcher.mark() if trainer.logs.dispatcher else None
        self.saver.save(state, trainer.global_step, names or (), (trainer.save_policy or SavePolicy()).keep_last, marks)
        self.saved_position, self._saved_at = position, monotonic()
        trainer.lane.switch(outer)

    def _weights(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "format_version": FORMAT_VERSION,
            "state_dict": trainer.module.state_dict(),
            "epoch": trainer.rounds_done,
            "global_step": trainer.global_step,
            "best_metric_value": float(trainer.best_metric_value),
            "hooks": self._hook_states(),
        }

    def _hook_states(self) -> dict[str, Any]:
        states = {}
        for identity, hook in self.trainer.calls.hooks.items():
            if overrides(hook, "state_dict"):
                try:
                    states[identity] = hook.state_dict()
                except Exception as error:
                    error.add_note(f"Raised by the hook {identity} in state_dict, at step {self.trainer.global_step}.")
                    raise
                if not isinstance(states[identity], dict):
                    raise CheckpointError(f"{identity}.state_dict must return a dict, not {states[identity]!r}.")
        return states

    def state(self) -> dict[str, Any]:
        """Everything that a resume needs, by reference. Only rank 0's is complete."""
        trainer = self.trainer
        state = self._weights()
        own = {"loader": trainer.feed.state_dict(), "storage": trainer.storage.state_dict()}
        return (
            state
            | own
            | {
                "optimizer": trainer.optimizer.state_dict(),
                "scheduler": trainer.scheduler.state_dict(),
                "scaler": trainer.scaler and trainer.scaler.state_dict(),
                "iter": trainer.steps_in_round,
                "round_is_closed": trainer.round_is_closed,
                "updates": trainer.updates,
                "samples_seen": trainer.samples_seen,
                "stop_reason": trainer.stop_reason,
                "metric": {key: _host(trainer.comm_info[key]) for key in METRIC_KEYS if key in trainer.comm_info},
                "stepper": trainer.stepper.state_dict(),
                "counters": trainer.counters.state_dict(),
                "open_row": trainer.logs.state_dict(),
                "ranks": self._other_ranks(own, state["hooks"]),
                "run": trainer.job.facts,
            }
        )

    def _other_ranks(self, own: dict[str, Any], hooks: dict[str, Any]) -> list[dict[str, Any]]:
        """Each further rank's own state. Of the hooks' states, only those that differ from rank 0's travel."""
        if not self.trainer.is_distributed:
            return []
        private = [identity for identity in hooks if not self.trainer.calls.hooks[identity].shared_state]
        digests = {identity: digest(hooks[identity], f"hooks[{identity!r}]") for identity in private}
        first = comm.broadcast(digests)
        own = own | {"hooks": {key: hooks[key] for key in private if digests[key] != first.get(key)}}
        on_host = {
            key: decode(encode(value, key, lambda tensor, _: tensor.detach().cpu())) for key, value in own.items()
        }
        return comm.gather(on_host)[1:]


def _host(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value
