"""Decides when a run is saved and under which names, and starts the save in the background."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from pimm.checkpoint.format import FORMAT_VERSION, decode, digest, encode
from pimm.checkpoint.saver import Saver
from pimm.checkpoint.store import BEST
from pimm.config import Config
from pimm.engines.loop.best import BestMetric
from pimm.engines.loop.progress import Progress
from pimm.engines.loop.sync import Decision, SavePolicy, SyncSchedule
from pimm.parallel import DataRanks, Parallel
from pimm.utils import comm
from pimm.utils.events import pooled
from pimm.utils.watchdog import PhaseTimer

logger = logging.getLogger("pimm")

State = dict[str, Any]

# These differ between ranks. Rank 0's stand under their names, and the others' under "ranks".
_PER_RANK = ("loader", "storage", "hooks")


class Destination(NamedTuple):
    """What a save needs of a run whose folder is open."""

    saver: Saver
    metadata: State
    #: Tells where the log files end, once all that was handed on is durable.
    log_offsets: Callable[[], Future[State] | None]
    #: The hooks whose state is the same on all ranks.
    shared_hooks: Callable[[], list[str]]
    timer: PhaseTimer


class Checkpointer:
    """Saves what `collect` returns, after calling `flush`. It needs a `destination` first."""

    def __init__(
        self,
        cfg: Config,
        parallel: Parallel,
        progress: Progress,
        best: BestMetric,
        sync: SyncSchedule,
        collect: Callable[[], State],
        flush: Callable[[], None],
    ) -> None:
        self._is_on = cfg.save_checkpoints
        self._parallel = parallel
        self._progress = progress
        self._best = best
        self._sync = sync
        self._collect = collect
        self._flush = flush
        self._saved_position: tuple[int, int, bool] | None = None
        self.destination: Destination | None = None
        self.set_policy(None)

    def set_policy(self, policy: SavePolicy | None) -> None:
        """Without one, only the best weights and the end of the run are saved."""
        self._saves_rounds = self._is_on and policy is not None
        self._needs_memory = self._saves_rounds
        self.policy = policy if policy is not None and self._is_on else SavePolicy()

    def save_if_due(self, decision: Decision, round_ended: bool, ends_job: bool) -> None:
        """Called after each step and each round, by all ranks together."""
        if self._needs_memory and self._progress.updates:
            self._reserve_memory()
        names = self._names_after_round() if round_ended else self._names_after_step()
        if names or (ends_job and (self._is_on or decision.stop)):
            self.save(names)
            return
        is_due = decision.save or (round_ended and self._saves_round())
        if is_due and self._position() != self._saved_position:
            self.save()

    def _saves_round(self) -> bool:
        return self._saves_rounds or (self._is_on and self._progress.is_finished())

    def _names_after_step(self) -> Sequence[str]:
        if not self._judge_new_report():
            return ()
        if self._best.is_shared or self._parallel.is_sharded or not self._parallel.is_distributed:
            return [BEST]
        self._save_weights_alone([BEST])  # The other ranks may not know of the metric.
        return ()

    def _names_after_round(self) -> Sequence[str]:
        self._best.share()
        names = [BEST] if self._judge_new_report() else []
        rounds = self._progress.rounds_done
        is_whole = self._progress.steps_in_round == 0
        if self.policy.save_freq and is_whole and rounds % self.policy.save_freq == 0:
            names.append(f"epoch_{rounds}")
        return names

    def _judge_new_report(self) -> bool:
        """Take in a new report of the metric, if there is one. Returns whether these weights are to be the best."""
        return self._best.has_new_report() and self._best.judge(self._progress.global_step) and self._is_on

    def _position(self) -> tuple[int, int, bool]:
        return self._progress.global_step, self._progress.rounds_done, self._progress.round_is_closed

    def save(self, names: Sequence[str] = ()) -> None:
        """Start writing a checkpoint, also under `names`. All ranks call this together."""
        destination = self.destination
        assert destination is not None
        outer = destination.timer.label
        destination.timer.switch("saving")
        self._flush()
        self._parallel.check_replicas()
        content = self._content(destination)
        content["ranks"] = _other_ranks(content, destination.shared_hooks(), self._parallel.data)
        content["names"] = list(names)
        step = self._progress.global_step
        destination.saver.save(content, step, names, self.policy.keep_last, destination.log_offsets())
        self._saved_position = self._position()
        self._sync.note_save()
        destination.timer.switch(outer)

    def _save_weights_alone(self, names: Sequence[str]) -> None:
        """Write a checkpoint that cannot be resumed from. Rank 0 may call this by itself."""
        assert self.destination is not None
        content = self._content(self.destination)
        kept = ("format_version", "run", "state_dict", "hooks", "best_metric_value", *self._progress.state_dict())
        self.destination.saver.save({key: content[key] for key in kept}, None, names, self.policy.keep_last)

    def _reserve_memory(self) -> None:
        """Get ready for the first save, now that the optimizer has made its state."""
        assert self.destination is not None
        self._needs_memory = False
        self.destination.saver.reserve(self._collect())

    def _content(self, destination: Destination) -> State:
        return {"format_version": FORMAT_VERSION, **self._collect(), "run": destination.metadata}

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self.destination is not None:
            self.destination.saver.check()

    def wait(self) -> None:
        """Return once this rank's saves are on disk."""
        if self.destination is not None:
            self.destination.saver.wait()


def _other_ranks(content: State, shared_hooks: Sequence[str], ranks: DataRanks) -> list[State]:
    """Each further rank's own state. Of the hooks' states, only those that differ from rank 0's travel."""
    if ranks.size == 1:
        return []
    private = {name: state for name, state in content["hooks"].items() if name not in shared_hooks}
    digests = {name: digest(state, f"hooks[{name!r}]") for name, state in private.items()}
    first_digests = comm.broadcast(digests)
    differing = {name: state for name, state in private.items() if digests[name] != first_digests.get(name)}
    states = {name: content[name] for name in _PER_RANK} | {"hooks": differing}
    on_host = {name: decode(encode(states[name], name, lambda tensor, _: tensor.detach().cpu())) for name in states}
    return ranks.gather(on_host)[1:]


def state_of_rank(content: State, ranks: DataRanks) -> State:
    """A checkpoint's `content`, with this rank's state in place of rank 0's. On another number, all take the same."""
    others = content.pop("ranks")
    if len(others) + 1 == ranks.size:
        if ranks.rank == 0:
            return content
        state = others[ranks.rank - 1]
        return content | state | {"hooks": content["hooks"] | state["hooks"]}
    if varied := sorted({hook for state in others for hook in state["hooks"]}):
        logger.warning(f"The state of {', '.join(varied)} differed between ranks. Every rank now has rank 0's.")
    return content | {"storage": pooled([content["storage"], *(state["storage"] for state in others)])}
