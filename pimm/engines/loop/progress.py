"""Where a run stands, and what one step came to."""

import math
from dataclasses import dataclass, field
from typing import Any

# The counters that a checkpoint holds, with their keys in it.
_SAVED = {
    "global_step": "global_step",
    "updates": "updates",
    "samples_seen": "samples_seen",
    "rounds_done": "epoch",
    "steps_in_round": "iter",
    "round_is_closed": "round_is_closed",
    "best_metric_value": "best_metric_value",
    "stop_reason": "stop_reason",
}


@dataclass
class TrainState:
    """The counters. Only the loop writes them."""

    #: Finished steps, those among them that changed the weights, and their samples over all ranks.
    global_step: int = 0
    updates: int = 0
    samples_seen: int = 0
    #: The round under way, from 0. It stays until the next one begins.
    round_index: int = 0
    rounds_done: int = 0
    steps_in_round: int = 0
    #: Whether `after_epoch` has run since the last step.
    round_is_closed: bool = True
    best_metric_value: float = -math.inf
    stop_reason: str | None = None

    # The length of the run. None where the config leaves it open, or only reading the data to its end tells.
    max_iter: int | None = None
    max_epoch: int | None = None
    total_steps: int | None = None

    def plan(self, max_iter: int | None, rounds: int, steps_per_round: int | None) -> None:
        """Set the length of the run. `max_iter` takes the place of `rounds`."""
        self.max_iter = max_iter
        if max_iter is None:
            self.max_epoch, self.total_steps = rounds, steps_per_round and steps_per_round * rounds
        else:
            self.max_epoch, self.total_steps = steps_per_round and -(-max_iter // steps_per_round), max_iter

    def is_done(self) -> bool:
        if self.stop_reason is not None:
            return True
        return self.rounds_done >= (self.max_epoch or 0) if self.max_iter is None else self.global_step >= self.max_iter

    def count_step(self, samples: int, is_skipped: bool) -> None:
        self.global_step += 1
        self.steps_in_round += 1
        self.updates += not is_skipped
        self.samples_seen += samples

    def close_round(self, is_whole: bool) -> None:
        """A round that was cut short keeps its position, so that a longer run can go on inside it."""
        self.round_is_closed = True
        if is_whole:
            self.rounds_done, self.steps_in_round = self.rounds_done + 1, 0

    def state_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, name) for name, key in _SAVED.items()}
        return own | {"best_metric_value": float(self.best_metric_value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[key] for name, key in _SAVED.items() if key in state})
        self.round_index = self.rounds_done


@dataclass(slots=True)
class StepResult:
    """What a step came to on this rank. Where the step reads nothing from the device, its numbers are tensors."""

    #: Of each micro-batch, at least the outputs that are one number.
    micro_outputs: list[dict[str, Any]] = field(default_factory=list)
    #: This rank's weight in the step's figures: its count over the mean count of a rank.
    weight: Any = 1
    #: The L2 norm of the whole gradient, before clipping. None under a `run_step` of the user's.
    grad_norm: Any = None
    #: The mean over the global batch, which all ranks share. None under a `run_step` of the user's.
    loss: Any = None
    #: Whether the weights were left alone, and whether a NaN or an infinity was the reason.
    is_skipped: bool = False
    is_faulty: bool = False
    #: Whether some rank has received a signal. All ranks have the same answer.
    is_signalled: bool = False
