"""The loader of held-out data. Over all ranks it gives every sample exactly once."""

import itertools
import logging
import math
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch

from pimm.datasets import tally
from pimm.datasets.collate import Collate, build_collate, collate_fn
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.buckets import group_by_shape
from pimm.datasets.loading.custom import count_samples
from pimm.datasets.loading.halving import halved
from pimm.datasets.loading.order import split_evenly
from pimm.datasets.loading.samples import SampleLoader
from pimm.datasets.loading.stream import SeededStream
from pimm.datasets.loading.stream_probe import copy_or_none, repeats_on_ranks
from pimm.datasets.loading.workers import Reader, Workers
from pimm.datasets.protocol import has_state, is_stream, shapes_of
from pimm.parallel import DataRanks
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all, seed_at, seed_host

logger = logging.getLogger("pimm")

_MODEL_SEED = derive_seed("validation model")


class EvalLoader:
    """`batch_size` is per rank, and `max_samples` keeps the first so many overall.

    A sample's seed depends on its index alone, so every pass sees the same data.
    """

    #: Set by `pimm check`, to cut every evaluation short.
    most_batches: int | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        num_workers: int = 0,
        collate: Collate | None = None,
        seed: int = 0,
        max_samples: int | None = None,
        ranks: DataRanks | None = None,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.collate = collate or build_collate(None, dataset)
        self.seed = seed
        self.max_samples = max_samples
        self.ranks = ranks or DataRanks.current()
        self._readers: int | None = None

    def _size(self) -> int:
        return len(self.dataset) if self.max_samples is None else min(len(self.dataset), self.max_samples)

    def __len__(self) -> int:
        """The number of batches that a loop over it gets, the same on every rank."""
        return len(self._even_shares())

    def batch_count(self) -> int | None:
        """The number of `batches`, fillers included. None for a stream."""
        return None if is_stream(self.dataset) else len(self._shares())

    def _shares(self) -> list[Sequence[int]]:
        """The indices of each of this rank's batches. Samples of different shapes go into different batches."""
        size = self._size()
        shapes = shapes_of(self.dataset)
        shares: list[Sequence[int]] = []
        for first in range(0, size, self.batch_size * self.ranks.size):
            starts = [first + rank * self.batch_size for rank in range(self.ranks.size)]
            by_rank = [range(start, min(start + self.batch_size, size)) for start in starts]
            if shapes is None:
                shares.append(by_rank[self.ranks.rank])
            else:
                groups = [group_by_shape(indices, shapes).values() for indices in by_rank]
                shares += [batches[self.ranks.rank] for batches in itertools.zip_longest(*groups, fillvalue=[])]
        return shares[: self.most_batches]

    def _even_shares(self) -> list[Sequence[int]]:
        """As `_shares`, with none empty. Where samples are too few for that, some batches take one more."""
        size = self._size()
        ranks = self.ranks.size
        if size % (self.batch_size * ranks) == 0 or ranks == 1 or shapes_of(self.dataset) is not None:
            return self._shares()
        count = min(math.ceil(size / (self.batch_size * ranks)), size // ranks)
        parts = range(self.ranks.rank, count * ranks, ranks)
        return [split_evenly(size, count * ranks, part) for part in parts[: self.most_batches]]

    def batches(self) -> Iterator[MicroBatch]:
        """This rank's batches. A rank whose share has run out gets fillers, with `samples == 0`.

        The global generators are seeded for each, so that a model that draws in eval mode does not notice the workers.
        """
        return self._seeded(self._shares)

    def __iter__(self) -> Iterator[Any]:
        """The batches alone. Each sample comes once, and all ranks get equally many, so a loop may hold collectives."""
        if not is_stream(self.dataset) and self._size() < self.ranks.size:
            raise self._uneven()
        for batch in self._seeded(self._even_shares):
            if self.ranks.size > 1 and self._may_have_fillers() and comm.any_rank(not batch.samples):
                raise self._uneven()
            yield batch.data

    def _may_have_fillers(self) -> bool:
        return is_stream(self.dataset) or shapes_of(self.dataset) is not None

    def _uneven(self) -> ConfigError:
        return ConfigError(
            f"The held-out data cannot give each of {self.ranks.size} ranks equally many batches without repeating a "
            "sample. Loop over val_loader.batches(), and leave out of the result those whose samples is 0."
        )

    def halves(self, batch: MicroBatch) -> list[MicroBatch] | None:
        """The batch as two smaller ones, for when it does not fit in memory. None if it cannot be cut."""
        if batch.samples < 2:
            return None
        if is_stream(self.dataset):
            return halved(batch, self.collate is collate_fn)
        middle = (batch.samples + 1) // 2
        return list(Reader.map(self._load, [batch.ids[:middle], batch.ids[middle:]], Workers()))

    def _seeded(self, shares: Callable[[], list[Sequence[int]]]) -> Iterator[MicroBatch]:
        with closing(self._batches(shares)) as batches:
            for batch in batches:
                seed_all(seed_at(_MODEL_SEED, batch.ids[0] if batch.samples else 0))
                yield batch

    def _batches(self, shares_of_rank: Callable[[], list[Sequence[int]]]) -> Generator[MicroBatch, None, None]:
        if is_stream(self.dataset):
            with _from_its_start(self.dataset) as stream:
                yield from itertools.islice(self._stream_batches(stream), self.most_batches)
            return
        shares = shares_of_rank()
        workers = Workers(min(self.num_workers, len(shares)) if len(shares) > 1 else 0)
        with closing(Reader.map(self._load, shares, workers)) as reader:
            yield from reader

    def _load(self, share: Sequence[int]) -> MicroBatch:
        base = derive_seed(self.seed, "evaluation")
        indices = share or range(1)
        with _full_precision():
            samples = SampleLoader(self.dataset).load(indices, base, indices)[1]
            seed_host(seed_at(base, -1 - indices[0]))
            data = self.collate(samples)
        for name, _, note in tally.collect():  # Kept out of the training data's counters.
            logger.warning(f"Held-out data: {note or name}")
        return MicroBatch(data, list(share), len(share))

    def _stream_batches(self, stream: Any) -> Iterator[MicroBatch]:
        """A stream's samples are numbered in turns: rank 0's first, rank 1's first, and so on."""
        ranks = self.ranks
        if self._readers is None:
            self._readers = ranks.size if repeats_on_ranks(stream, self.seed, ranks) else 1
        numbers = range(ranks.rank, self.max_samples or sys.maxsize, ranks.size)
        items = zip(numbers, SeededStream(stream, self.seed, ranks.rank, readers=self._readers).read(0), strict=False)
        spare: list[Any] = []  # One sample, from which a rank that has run out makes its fillers.
        while True:
            with preserved_rng(), _full_precision():
                chunk = {number: sample for number, (_, sample) in itertools.islice(items, self.batch_size)}
            samples = list(chunk.values())
            offers = ranks.all_gather((bool(samples), [] if spare else samples[:1]))
            if not any(has_data for has_data, _ in offers):
                return
            spare = spare or next(offer for has_data, offer in offers if has_data)
            yield MicroBatch(self.collate(samples or spare), list(chunk), len(chunk))


@contextmanager
def _from_its_start(stream: Any) -> Iterator[Any]:
    """The stream, such that reading all or part of it leaves no trace for the next pass."""
    if has_state(stream):
        state = deepcopy(stream.state_dict())
        try:
            yield stream
        finally:
            stream.load_state_dict(state)
        return
    copy = copy_or_none(stream)
    if copy is None and isinstance(stream, Iterator):
        raise ConfigError(
            f"The held-out stream {type(stream).__name__} is its own iterator, and cannot be copied, so a second "
            "validation would get other samples. Give it state_dict and load_state_dict."
        )
    yield stream if copy is None else copy


def _full_precision() -> AbstractContextManager[Any]:
    """An evaluator loops over the loader under autocast, which is meant for the model and not for the transforms."""
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


def batches_of(loader: Any) -> Iterator[MicroBatch]:
    """The batches of an `EvalLoader`, or of any iterable that a trainer's subclass built in its place."""
    if isinstance(loader, EvalLoader):
        return loader.batches()
    return (MicroBatch(data, (), count_samples(data)) for data in loader)
