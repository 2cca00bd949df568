"""The loader of held-out data. Over all ranks it gives every sample exactly once."""

import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch

from pimm.datasets import tally
from pimm.datasets.batches import MicroBatch
from pimm.datasets.collate import Collate, build_collate, collate_fn
from pimm.datasets.custom import count_samples
from pimm.datasets.feed import is_stream
from pimm.datasets.samples import SampleLoader
from pimm.datasets.stream import SeededStream
from pimm.datasets.workers import Reader, Workers
from pimm.utils import comm
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all, seed_at, seed_host

logger = logging.getLogger("pimm")

_CHEAP_SAMPLES_AT_ONCE = 64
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
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.collate = collate or build_collate(None, dataset)
        self.seed = seed
        self.max_samples = max_samples
        self._samples = SampleLoader(dataset)
        self._warned = False

    def _size(self) -> int:
        return len(self.dataset) if self.max_samples is None else min(len(self.dataset), self.max_samples)

    def __len__(self) -> int:
        """The number of batches, the same on every rank."""
        count = -(-self._size() // (self.batch_size * comm.get_world_size()))
        return min(count, self.most_batches or count)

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
            yield from itertools.islice(self._stream_batches(), self.most_batches)
            return
        if self._samples.dataset is not self.dataset:
            self._samples = SampleLoader(self.dataset)
        size, stride = self._size(), self.batch_size * comm.get_world_size()
        starts = range(comm.get_rank() * self.batch_size, len(self) * stride, stride)
        shares = (range(start, min(start + self.batch_size, size)) for start in starts)
        if self.num_workers and len(self) > 1:
            reader = Reader.map(self._load, shares, Workers(min(self.num_workers, len(self))))
        else:
            reader = Reader.produce(lambda: self._load_each(shares), Workers())
        try:
            yield from reader
        finally:
            reader.close()

    def _load(self, share: range) -> MicroBatch:
        return next(self._load_each(iter([share])))

    def _load_each(self, shares: Iterator[range]) -> Iterator[MicroBatch]:
        """Cheap samples are read for several small batches at once, since each read begins with a seeding."""
        base, together = derive_seed(self.seed, "evaluation"), max(_CHEAP_SAMPLES_AT_ONCE // self.batch_size, 1)
        while group := list(itertools.islice(shares, together if self._samples.is_cheap else 1)):
            indices = [index for share in group for index in share or range(1)]
            with _full_precision():
                samples = self._samples.load(indices, base, indices)[1]
            for share in group:
                yield self._take(share, samples, base)

    def _take(self, share: range, samples: list[Any], base: int) -> MicroBatch:
        """Collate `share` from the front of `samples`, which lets go of them."""
        if self.collate is not collate_fn:  # The default draws nothing.
            seed_host(seed_at(base, -1 - (share[0] if share else 0)))
        with _full_precision():
            data = self.collate(samples[: len(share) or 1])
        del samples[: len(share) or 1]
        for name, _, note in tally.collect():  # Kept out of the training data's counters.
            logger.warning(f"Held-out data: {note or name}")
        return MicroBatch(data, list(share), len(share))

    def _stream_batches(self) -> Iterator[MicroBatch]:
        """A stream splits itself over ranks, so its samples are numbered in turns: rank 0's first, rank 1's first..."""
        rank, world = comm.get_rank(), comm.get_world_size()
        numbers = itertools.count(rank, world) if self.max_samples is None else range(rank, self.max_samples, world)
        items = zip(numbers, SeededStream(self.dataset, self.seed, rank).read(0), strict=False)
        spare = None
        while True:
            with preserved_rng(), _full_precision():
                chunk = list(itertools.islice(items, self.batch_size))
            offers = comm.all_gather((bool(chunk), spare is None and chunk and chunk[0][1][1]))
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


def _full_precision() -> AbstractContextManager[Any]:
    """An evaluator loops over the loader under autocast, which is meant for the model and not for the transforms."""
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


def batches_of(loader: Any) -> Iterator[MicroBatch]:
    """The batches of an `EvalLoader`, or of any iterable that a trainer's subclass built in its place."""
    if isinstance(loader, EvalLoader):
        return loader.batches()
    return (MicroBatch(data, (), count_samples(data)) for data in loader)
