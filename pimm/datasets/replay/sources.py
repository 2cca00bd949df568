"""What the trainer's replay fetches from. Loading and augmenting run in worker processes, one batch at a time."""

import itertools
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

from pimm.datasets import tally
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.feed import Batching
from pimm.datasets.loading.fetch import StepFetcher
from pimm.datasets.loading.stream import Position, StepProducer, check_length, start_of_pass
from pimm.datasets.loading.workers import Reader
from pimm.datasets.replay.cache import Fetched, Mark, numbers_of, revisit
from pimm.datasets.replay.copies import Copier
from pimm.utils.seeding import derive_seed, seed_host


class Source:
    """Its readers give a `Fetched` per batch, whose `info` is the step without its data, pass after pass.

    One whose `info` has no micro-batch ends a pass, and its `after` is the source's state for the next.
    """

    #: Batches in a pass, where that is known.
    length: int | None = None

    def __init__(self, batching: Batching, copier: Copier) -> None:
        self.batching = batching
        self.copier = copier

    def open(self, epoch: int, marks: list[Mark]) -> Reader:
        raise NotImplementedError

    def use(self, dataset: Any) -> None:
        """Take the dataset as hooks have left it."""
        raise NotImplementedError

    def seek(self, position: Any) -> bool:
        """Put the dataset where a pass begins. False if only the worker knows where that is."""
        return True

    def _fetched(self, step: Step, epoch: int, number: int, after: Any = None) -> Fetched:
        (batch,), batching = step.micro_batches, self.batching
        if self.copier.takes_generator:  # A worker has the global generators to itself, so these may be used too.
            seed_host(derive_seed(batching.seed, "replay globals", batching.ranks.rank, epoch, number))
        try:
            copies = self.copier(batch.data, batching.seed, batching.ranks.rank, epoch, number, self.length)
        except Exception as error:
            raise RuntimeError(f"The augment function failed: {type(error).__name__}: {error}") from error
        events = [*step.events, *tally.collect()]
        return Fetched(copies, after, Step([MicroBatch(None, batch.ids, batch.samples)], 0, events))


class IndexedSource(Source):
    def __init__(self, dataset: Any, batching: Batching, copier: Copier) -> None:
        super().__init__(batching, copier)
        self.fetcher = StepFetcher(dataset, batching)
        self.length = self.fetcher.steps_per_pass

    def open(self, epoch: int, marks: list[Mark]) -> Reader:
        count = self.fetcher.steps_per_pass + 1
        first = ((epoch, number) for number in itertools.takewhile(count.__gt__, numbers_of(marks)))
        later = (divmod(at, count) for at in itertools.count((epoch + 1) * count))
        return Reader.map(self._load, itertools.chain(first, later), self.batching.workers)

    def use(self, dataset: Any) -> None:
        self.fetcher.use(dataset)

    def _load(self, position: tuple[int, int]) -> Fetched:
        if position[1] == self.length:
            return Fetched([], None, Step([]))
        return self._fetched(self.fetcher(position), *position)


class StreamSource(Source):
    def __init__(self, dataset: Any, batching: Batching, copier: Copier) -> None:
        super().__init__(batching, copier)
        self.producer = StepProducer(dataset, batching)
        self._samples = len(dataset) if isinstance(dataset, Sized) else None
        if self._samples is not None and batching.packing is None:
            self.length = batching.ranks.fewest(max(self._samples // batching.per_rank, 1))

    def use(self, dataset: Any) -> None:
        check_length(dataset, self._samples)
        self.producer.use(dataset, start_of_pass(0))

    def seek(self, position: Any) -> bool:
        if position is not None:
            self.producer.seek(position)
        return self.producer.source.is_stateful

    def open(self, epoch: int, marks: list[Mark]) -> Reader:
        start = start_of_pass(epoch) | {"stream": self.producer.stream.state_dict()}
        marks = [(number, position or start) for number, position in marks]
        return Reader.produce(partial(self._produce, marks), self.batching.workers)

    def _produce(self, marks: list[tuple[int, Position]]) -> Iterator[Fetched]:
        for _, (step, after) in revisit(lambda mark: self.producer(mark[1]), marks, self.producer.source.is_stateful):
            if step.micro_batches:
                yield self._fetched(step, after["epoch"], after["step"] - 1, after)
            else:
                yield Fetched([], after, step)
