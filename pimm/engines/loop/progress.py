"""Where a run stands: its counters, its length, and why it stops."""

import math
from dataclasses import dataclass
from typing import Any

# The counters that a checkpoint holds, with their keys in it.
_SAVED = {
    "global_step": "global_step",
    "updates": "updates",
    "samples_seen": "samples_seen",
    "rounds_done": "epoch",
    "steps_in_round": "iter",
    "round_is_closed": "round_is_closed",
    "stop_reason": "stop_reason",
}


@dataclass
class Progress:
    """The counters of a run. A round is what lies between `before_epoch` and `after_epoch`."""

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
    stop_reason: str | None = None

    # The length of the run. None where the config leaves it open, or only reading the data to its end tells.
    max_iter: int | None = None
    max_epoch: int | None = None
    total_steps: int | None = None
    steps_per_round: int | None = None
    #: False under `test_only`.
    trains: bool = True

    def plan(self, max_iter: int | None, rounds: int, steps_per_round: int | None) -> None:
        """Set the length of the run. `max_iter` takes the place of `rounds`."""
        self.max_iter = max_iter
        self.steps_per_round = steps_per_round
        if max_iter is None:
            self.max_epoch = rounds
            self.total_steps = steps_per_round and steps_per_round * rounds
        else:
            self.max_epoch = steps_per_round and math.ceil(max_iter / steps_per_round)
            self.total_steps = max_iter

    def has_steps_left(self) -> bool:
        if self.stop_reason is not None:
            return False
        if self.max_iter is not None:
            return self.global_step < self.max_iter
        return self.rounds_done < (self.max_epoch or 0)

    def is_finished(self) -> bool:
        """Whether the last step is done, and its round closed."""
        return not self.trains or (self.round_is_closed and not self.has_steps_left())

    def is_inside_round(self) -> bool:
        """Whether training goes on in a round that an earlier job began."""
        return self.steps_in_round > 0 and not self.is_finished()

    def is_last_round(self) -> bool:
        """Once a round's steps are done: whether the run ends with it."""
        if self.max_iter is None and self.rounds_done + 1 == self.max_epoch:
            return True
        return not self.has_steps_left()

    def open_round(self) -> None:
        self.round_index = self.rounds_done
        self.round_is_closed = False

    def count_step(self, samples: int, is_skipped: bool) -> None:
        self.global_step += 1
        self.steps_in_round += 1
        self.updates += not is_skipped
        self.samples_seen += samples

    def is_round_whole(self) -> bool:
        """Once a round's steps are done: whether it had all of them, and was not cut short by the run's end."""
        return self.has_steps_left() or self.steps_in_round == self.steps_per_round

    def close_round(self, is_whole: bool) -> None:
        """A round that was cut short keeps its position, so that a longer run can go on inside it."""
        self.round_is_closed = True
        if is_whole:
            self.rounds_done += 1
            self.steps_in_round = 0

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _SAVED.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[key] for name, key in _SAVED.items() if key in state})
        self.round_index = self.rounds_done
