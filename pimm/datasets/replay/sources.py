"""What the trainer's replay fetches from. Loading and augmenting run in worker processes, one batch at a time."""

import itertools
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, NamedTuple

from pimm.datasets import tally
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.feed import Batching
from pimm.datasets.loading.fetch import StepFetcher
from pimm.datasets.loading.stream import Position, StepProducer, check_length, start_of_pass
from pimm.datasets.loading.workers import Reader
from pimm.datasets.replay.cache import Bookmark, Fetched, numbers_from, revisit
from pimm.datasets.replay.copies import Copier, PassKey
from pimm.utils.seeding import derive_seed, seed_host


class BatchInfo(NamedTuple):
    """What the loader said of a fetched batch. A filler has 0 `samples`."""

    events: list[tally.Event]
    ids: list[Any]
    samples: int = 0
    weight: float = 1.0
    #: It is no batch, but the end of a pass. The `after` of its `Fetched` is the source's state for the next.
    ends_pass: bool = False


class Source:
    """Opens readers that give a `Fetched` for each batch, pass after pass, with a `BatchInfo`."""

    #: Batches in a pass, where that is known.
    length: int | None = None
    has_buckets = False

    def __init__(self, batching: Batching, copier: Copier) -> None:
        self.batching = batching
        self.copier = copier

    def open(self, epoch: int, bookmarks: list[Bookmark]) -> Reader:
        raise NotImplementedError

    def use(self, dataset: Any) -> None:
        """Take the dataset as hooks have left it."""
        raise NotImplementedError

    def seek(self, position: Position | None) -> bool:
        """Put the dataset where a pass begins. False if only the worker knows where that is."""
        return True

    def signature(self) -> dict[str, int]:
        return {}

    def _copied(self, step: Step, epoch: int, number: int) -> Fetched:
        (batch,) = step.micro_batches
        key = PassKey(self.batching.seed, self.batching.ranks.rank, epoch)
        if self.copier.takes_generator:  # A worker has the global generators to itself, so these may be used too.
            seed_host(derive_seed(key.seed, "replay globals", key.rank, epoch, number))
        try:
            copies = self.copier(batch.data, key, number, self.length)
        except Exception as error:
            raise RuntimeError(f"The augment function failed: {type(error).__name__}: {error}") from error
        info = BatchInfo([*step.events, *tally.collect()], list(batch.ids), batch.samples, step.weight)
        return Fetched(copies, info=info)


class IndexedSource(Source):
    """The batches of a dataset with an index, each fetched by its number."""

    def __init__(self, dataset: Any, batching: Batching, copier: Copier) -> None:
        super().__init__(batching, copier)
        self.fetcher = StepFetcher(dataset, batching)
        self.length = self.fetcher.steps_per_pass
        self.has_buckets = self.fetcher.buckets is not None

    def open(self, epoch: int, bookmarks: list[Bookmark]) -> Reader:
        count = self.fetcher.steps_per_pass + 1  # The last of a pass is its end.
        this_pass = itertools.takewhile(lambda number: number < count, numbers_from(bookmarks))
        first = ((epoch, number) for number in this_pass)
        later = (divmod(position, count) for position in itertools.count((epoch + 1) * count))
        return Reader.map(self._load, itertools.chain(first, later), self.batching.workers)

    def use(self, dataset: Any) -> None:
        self.fetcher.use(dataset)

    def signature(self) -> dict[str, int]:
        return self.fetcher.bucket_signature()

    def _load(self, position: tuple[int, int]) -> Fetched:
        epoch, number = position
        if number == self.length:
            return Fetched([], info=BatchInfo([], [], ends_pass=True))
        fetched = self._copied(self.fetcher(position), epoch, number)
        if self.fetcher.buckets is None:
            return fetched
        return fetched._replace(bucket=self.fetcher.buckets.shape(epoch, number))


class StreamSource(Source):
    """The batches of a stream, which is restored or read again to reach one."""

    def __init__(self, dataset: Any, batching: Batching, copier: Copier) -> None:
        super().__init__(batching, copier)
        self.producer = StepProducer(dataset, batching)
        self._samples = len(dataset) if isinstance(dataset, Sized) else None
        if self._samples is not None and batching.packing is None:
            self.length = batching.ranks.fewest(max(self._samples // batching.per_rank, 1))

    def use(self, dataset: Any) -> None:
        check_length(dataset, self._samples)
        self.producer.use(dataset, start_of_pass(0))

    def seek(self, position: Position | None) -> bool:
        if position is not None:
            self.producer.seek(position)
        return self.producer.source.is_stateful

    def open(self, epoch: int, bookmarks: list[Bookmark]) -> Reader:
        start = start_of_pass(epoch) | {"stream": self.producer.stream.state_dict()}
        bookmarks = [(number, position or start) for number, position in bookmarks]
        return Reader.produce(partial(self._produce, bookmarks), self.batching.workers)

    def _produce(self, bookmarks: list[Bookmark]) -> Iterator[Fetched]:
        can_seek = self.producer.source.is_stateful
        for _, (step, after) in revisit(lambda bookmark: self.producer(bookmark[1]), bookmarks, can_seek):
            if step.micro_batches:
                yield self._copied(step, after["epoch"], after["step"] - 1)._replace(after=after)
            else:
                yield Fetched([], after, BatchInfo(list(step.events), [], ends_pass=True))
