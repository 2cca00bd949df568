"""What the trainer takes its steps from, and the settings that all feeds share."""

import itertools
import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pimm.datasets.collate import Collate, collate_fn
from pimm.datasets.loading.batches import MicroBatch, Packing, Step
from pimm.datasets.loading.skips import StepSet
from pimm.datasets.loading.workers import Reader, Workers
from pimm.datasets.tally import Event
from pimm.parallel import DataRanks
from pimm.utils import comm

logger = logging.getLogger("pimm")


@dataclass(frozen=True)
class Batching:
    """How samples become steps. `batch_size` is over all ranks, and a round is `passes` passes over the data."""

    batch_size: int
    accumulation: int = 1
    passes: int = 1
    seed: int = 0
    ranks: DataRanks = field(default_factory=DataRanks)
    collate: Collate = collate_fn
    packing: Packing | None = None
    mix_prob: float = 0
    max_bad_samples: int = 0
    workers: Workers = field(default_factory=Workers)
    #: The trainer passes over these steps, so a feed that can seek need not load them.
    skipped: StepSet = field(default_factory=StepSet)
    #: Whether each micro-batch also carries its samples as they were before the collate.
    keeps_samples: bool = False
    #: The most points or tokens in one forward pass.
    budget: int | None = None
    #: How often each micro-batch is halved beyond that, after a lack of memory.
    halvings: int = 0
    #: Whether a stream that gives every rank the same samples is split. Runs of earlier formats go on without.
    splits_streams: bool = True

    @property
    def per_rank(self) -> int:
        return self.batch_size // self.ranks.size

    def signature(self) -> dict[str, Any]:
        signature = {
            "step_size": self.batch_size * self.accumulation,
            "seed": self.seed,
            "passes_per_round": self.passes,
        }
        return signature | (self.packing.signature() if self.packing else {})


class Feed:
    """A source of steps. Its length is the number of steps in a round.

    Workers start anew with each round, so that whatever hooks have done to the dataset reaches them.
    """

    #: False where the number of steps that the config implies cannot be worked out, so that `max_iter` must give it.
    is_bounded = True

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self._dataset = dataset
        self.batching = batching
        self.batch_size = batching.per_rank
        #: None where only reading to the end tells.
        self.steps_per_epoch: int | None = None
        #: Counts that belong to no step, such as samples dropped at the end of a pass. The trainer takes them.
        self.events: list[Event] = []
        self._reader: Reader | None = None
        self._is_dataset_exposed = False

    @property
    def read_only_dataset(self) -> Any:
        """The dataset, for those who only look at it."""
        return self._dataset

    @property
    def dataset(self) -> Any:
        """Between rounds, a hook may change it or put another in its place."""
        self._is_dataset_exposed = True
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._dataset = dataset
        self._is_dataset_exposed = True

    def steps(self, round_index: int, start: int) -> Generator[Step, None, None]:
        """This rank's steps of a round, from number `start` on. All ranks get equally many."""
        raise NotImplementedError

    def signature(self) -> dict[str, Any]:
        """The values that give a position its meaning. A resume refuses to change them."""
        return self.batching.signature()

    def describe(self) -> str:
        """A line for the log."""
        return ""

    def reload(self, halvings: int) -> list[MicroBatch] | None:
        """The micro-batches of the last step given out, each halved so many times. None if they cannot be had again."""
        return None

    def keep_samples(self) -> None:
        """From now on give each micro-batch its `uncollated` samples, if this feed has them."""

    def whereabouts(self) -> str:
        """What holds up the next step. Another thread may ask."""
        return reader.whereabouts() if (reader := self._reader) else ""

    def remedy(self, slowdown: float) -> str:
        """What to do if steps take `slowdown` times as long as they would with their data at hand."""
        return f"Raise num_worker, or replay each batch {slowdown:.1f} times with data.replay."

    def state_dict(self) -> dict[str, Any]:
        """What this rank needs, beyond the position, to go on after the last step that it gave out."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        """End the workers. The position stays."""
        reader = self._reader
        self._reader = None
        if reader is not None:
            reader.close()

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError("This loader reads a stream of unknown length.")
        return self.steps_per_epoch

    def __bool__(self) -> bool:
        return True


class IteratorFeed(Feed):
    """A feed whose passes end when they run out, which may happen on one rank before another."""

    pass_index = 0
    _has_noted_length = False

    def steps(self, round_index: int, start: int) -> Generator[Step, None, None]:
        given = start
        self.begin_round(round_index)
        while self.pass_index < (round_index + 1) * self.batching.passes:
            steps = self.read_pass()
            while True:
                local_step = next(steps, None)
                step = self._sync_step_or_end(local_step)
                if step is None:
                    break
                if given == self.steps_per_epoch:
                    self.overrun()
                    self.end_round()
                    return
                given += 1
                yield step
            self.end_pass(iter(()) if local_step is None else itertools.chain([local_step], steps))
        if given < (self.steps_per_epoch or 0):
            self.note_length(is_longer=False)
        self.end_round()

    def _sync_step_or_end(self, step: Step | None) -> Step | None:
        """`step` with its samples counted over all ranks, or None on every rank once one has run out."""
        if self.batching.ranks.size == 1:
            return step
        samples, ended = self.batching.ranks.sum(torch.tensor([step.samples if step else 0, step is None])).tolist()
        return None if step is None or ended else replace(step, samples=samples, id_rank=self.batching.ranks.rank)

    def begin_round(self, round_index: int) -> None:
        """Called after the hooks of `before_epoch`."""

    def read_pass(self) -> Iterator[Step]:
        """This rank's remaining steps of pass `pass_index`, each with this rank's count of samples."""
        raise NotImplementedError

    def end_pass(self, unused: Iterator[Step]) -> None:
        """Move on to the next pass. `unused` is what this rank still had when another ran out."""
        raise NotImplementedError

    def overrun(self) -> None:
        """The last step read lies beyond the stated length of a round, which ends here."""
        raise NotImplementedError

    def end_round(self) -> None:
        """Called before the hooks of `after_epoch`."""

    def note_length(self, is_longer: bool) -> None:
        """Say once that the data is not as long as its `__len__` states."""
        if not self._has_noted_length and comm.is_main_process():
            effect = "runs on past its __len__, where each round ends" if is_longer else "ends before its __len__"
            remedy = "" if is_longer else ", so the schedule will not reach its end. __len__ is this rank's share"
            logger.warning(f"The training data {effect}{remedy}.")
        self._has_noted_length = True


def restarted_if_spent(source: Iterable[Any]) -> Iterator[Any]:
    """The next pass of a source that was restored between two. Its state may be that of the end of the last."""

    def passes(items: Iterator[Any]) -> Iterator[Iterator[Any]]:
        first = list(itertools.islice(items, 1))  # Not before it is asked for, and under that request's seed.
        yield itertools.chain(first, items) if first else iter(source)

    return itertools.chain.from_iterable(passes(iter(source)))
