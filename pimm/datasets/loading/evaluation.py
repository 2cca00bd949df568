"""The loader of held-out data. Over all ranks it gives every sample exactly once."""

import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch

from pimm.datasets import tally
from pimm.datasets.collate import Collate, build_collate
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.buckets import group_by_shape
from pimm.datasets.loading.custom import count_samples
from pimm.datasets.loading.samples import SampleLoader
from pimm.datasets.loading.stream import SeededStream
from pimm.datasets.loading.workers import Reader, Workers
from pimm.datasets.protocol import has_state, is_stream, shapes_of
from pimm.parallel import DataRanks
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
        self._warned = False

    def _size(self) -> int:
        return len(self.dataset) if self.max_samples is None else min(len(self.dataset), self.max_samples)

    def __len__(self) -> int:
        """The number of batches, the same on every rank."""
        return len(self._shares())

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

    def batches(self) -> Iterator[MicroBatch]:
        """This rank's batches. A rank whose share has run out gets fillers, with `samples == 0`.

        The global generators are seeded for each, so that a model that draws in eval mode does not notice the workers.
        """
        with closing(self._batches()) as batches:
            for batch in batches:
                seed_all(seed_at(_MODEL_SEED, batch.ids[0] if batch.samples else 0))
                yield batch

    def _batches(self) -> Generator[MicroBatch, None, None]:
        if is_stream(self.dataset):
            with _from_its_start(self.dataset) as stream:
                yield from itertools.islice(self._stream_batches(stream), self.most_batches)
            return
        shares = self._shares()
        workers = Workers(min(self.num_workers, len(shares)) if len(shares) > 1 else 0)
        with closing(Reader.map(self._load, shares, workers)) as reader:
            yield from reader

    def _load(self, share: Sequence[int]) -> MicroBatch:
        base, indices = derive_seed(self.seed, "evaluation"), share or range(1)
        with _full_precision():
            samples = SampleLoader(self.dataset).load(indices, base, indices)[1]
            seed_host(seed_at(base, -1 - indices[0]))
            data = self.collate(samples)
        for name, _, note in tally.collect():  # Kept out of the training data's counters.
            logger.warning(f"Held-out data: {note or name}")
        return MicroBatch(data, list(share), len(share))

    def _stream_batches(self, stream: Any) -> Iterator[MicroBatch]:
        """A stream splits itself over ranks, so its samples are numbered in turns: rank 0's first, rank 1's first..."""
        rank, world = self.ranks.rank, self.ranks.size
        numbers = itertools.count(rank, world) if self.max_samples is None else range(rank, self.max_samples, world)
        items = zip(numbers, SeededStream(stream, self.seed, rank).read(0), strict=False)
        spare = None
        while True:
            with preserved_rng(), _full_precision():
                chunk = list(itertools.islice(items, self.batch_size))
            offers = self.ranks.all_gather((bool(chunk), spare is None and chunk and chunk[0][1][1]))
            if not any(has_data for has_data, _ in offers):
                return
            spare = spare or next(sample for has_data, sample in offers if has_data)
            data = self.collate([sample for _, (_, sample) in chunk] or [spare])
            yield MicroBatch(data, [number for number, _ in chunk], len(chunk))

    def __iter__(self) -> Iterator[Any]:
        """The batches alone, fillers included, so that code with a collective in its loop does not hang."""
        for batch in self.batches():
            if not batch.samples and not self._warned:
                self._warned = True
                logger.warning(
                    "This rank's share of the held-out data is short, so it repeats a sample. "
                    "For exact figures, loop over val_loader.batches() and skip those with samples == 0."
                )
            yield batch.data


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
    try:
        stream = deepcopy(stream)
    except Exception as error:
        logger.warning(f"A held-out stream has no state_dict and cannot be copied ({error}), so its passes may differ.")
    yield stream


def _full_precision() -> AbstractContextManager[Any]:
    """An evaluator loops over the loader under autocast, which is meant for the model and not for the transforms."""
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


def batches_of(loader: Any) -> Iterator[MicroBatch]:
    """The batches of an `EvalLoader`, or of any iterable that a trainer's subclass built in its place."""
    if isinstance(loader, EvalLoader):
        return loader.batches()
    return (MicroBatch(data, (), count_samples(data)) for data in loader)
