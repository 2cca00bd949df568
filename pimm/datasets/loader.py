"""The training loader of a dataset with an index.

A step is a pure function of its pass and its number, so a worker needs nothing but those two, a resume is a seek, and
reading ahead runs straight across the edge of an epoch.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from types import ModuleType
from typing import Any

from pimm.datasets import tally
from pimm.datasets.batches import MicroBatch, Step
from pimm.datasets.collate import collate_fn
from pimm.datasets.feed import Batching, Feed
from pimm.datasets.mix import is_mixed, merge_pairs
from pimm.datasets.order import Order, ShuffledOrder
from pimm.datasets.samples import SampleLoader
from pimm.datasets.workers import Reader
from pimm.utils.errors import SampleError
from pimm.utils.seeding import derive_seed, seed_at, seed_host


def deal(size: int, parts: int, part: int, unit: int = 1) -> range:
    """Share number `part` of range(size), cut into `parts` runs of whole units that differ by one unit at most."""
    each, extra = divmod(-(-size // unit), parts)
    start = part * each + min(part, extra)
    return range(min(start * unit, size), min((start + each + (part < extra)) * unit, size))


class StepFetcher:
    """Loads this rank's part of the step at (pass, number)."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset = dataset
        self.batching = batching
        self.size = batching.batch_size * batching.accumulation
        self.samples = SampleLoader(
            dataset, batching.max_bad_samples, batching.packing.admit if batching.packing else None
        )
        self.order: Order
        if batching.packing is not None:
            self.order = batching.packing.order()
        elif hasattr(dataset, "make_order"):
            self.order = dataset.make_order(batching.seed)
        else:
            self.order = ShuffledOrder(len(dataset), batching.seed)
        slots = len(self.order)
        self.steps_per_pass = -(-slots // self.size) if batching.packing else max(slots // self.size, 1)
        self._epoch = -1
        self._sample_base = self._collate_base = 0

    def __call__(self, position: tuple[int, int]) -> Step:
        epoch, number = position
        batching = self.batching
        if epoch != self._epoch:
            self._begin_pass(epoch)
        if batching.packing and number == 0 and batching.rank == 0:
            batching.packing.begin_pass()
        first = number * self.size
        slots: Sequence[Any] = self.order.slots(epoch, first, min(first + self.size, len(self.order)))
        mixed = is_mixed(batching.mix_prob, batching.seed, epoch, number)
        parts = batching.accumulation * batching.world_size
        micro_batches = []
        for part in range(batching.rank, parts, batching.world_size):
            share = deal(len(slots), parts, part, 1 + mixed)
            if not share and not deal(len(slots), parts, part - batching.rank, 1 + mixed):
                break  # Empty on every rank.
            batch = self._load(slots[share.start : share.stop], first + share.start) or self._filler(epoch)
            if mixed:
                batch.data = merge_pairs(batch.data)
            micro_batches.append(batch)
        return Step(micro_batches, sum(map(len, slots)) if batching.packing else len(slots), tally.collect())

    def _begin_pass(self, epoch: int) -> None:
        self._epoch = epoch
        self._sample_base = derive_seed(self.batching.seed, "sample", epoch)
        self._collate_base = derive_seed(self.batching.seed, "collate", epoch)
        if hasattr(self.dataset, "set_epoch"):
            seed_host(self._collate_base)
            self.dataset.set_epoch(epoch)

    def _load(self, slots: Sequence[Any], first: int) -> MicroBatch | None:
        if not slots:
            return None
        packing = self.batching.packing
        if packing is None:
            # An order of the dataset's own may repeat an index within a pass, and each visit deserves its own seed.
            positions = slots if type(self.order) is ShuffledOrder else range(first, first + len(slots))
            ids, samples = self.samples.load(slots, self._sample_base, positions)
            if self.batching.collate is not collate_fn:  # The default draws nothing.
                seed_host(seed_at(self._collate_base, first))
            return MicroBatch(self.batching.collate(samples), ids, len(ids))
        loaded = [self.samples.load(pack, self._sample_base, pack, replace=False) for pack in slots]
        kept = [[pair for pair in zip(*pack, strict=True) if pair[1] is not None] for pack in loaded]
        pack_ids, packs = ([[pair[part] for pair in pack] for pack in kept if pack] for part in (0, 1))
        if not packs:
            return None
        seed_host(seed_at(self._collate_base, first))
        ids = list(itertools.chain.from_iterable(pack_ids))
        return MicroBatch(packing.collate(packs, pack_ids), ids, len(ids))

    def _filler(self, epoch: int) -> MicroBatch:
        """A batch that counts for nothing, so that a rank with an empty share still joins the collectives."""
        counted, width = tally.collect(), min(self.batching.per_rank, 2)
        for first in range(0, len(self.order), width):
            if batch := self._load(self.order.slots(epoch, first, min(first + width, len(self.order))), first):
                tally.collect()
                for event in counted:
                    tally.count(*event)
                return MicroBatch(batch.data, (), 0)
        raise SampleError("No sample of data.train could be loaded.")


def _outline(value: Any, depth: int = 5) -> Any:
    """The settings of an object and of the small ones that it holds. Anything large counts by its identity."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return repr(value)  # NaN differs from itself.
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
    if not parts or len(parts) > 64 or depth == 0 or isinstance(value, type | ModuleType):
        return id(value), len(parts or ())
    return [_outline(part, depth - 1) for part in (parts.values() if isinstance(parts, dict) else parts)]


class TrainLoader(Feed):
    """Iterating it yields the micro-batches of a round, without moving the trainer's position."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        super().__init__(dataset)
        self.batching = batching
        self.batch_size = batching.per_rank
        self.fetcher = StepFetcher(dataset, batching)
        self.steps_per_epoch = self.fetcher.steps_per_pass * batching.passes
        self.counts_samples = batching.packing is None
        self.epoch = 0
        self._reader: Reader | None = None
        self._next = -1
        self._outline: Any = None

    def _read(self, numbers: Iterator[int]) -> Reader:
        positions = map(divmod, numbers, itertools.repeat(self.fetcher.steps_per_pass))
        return Reader.map(self.fetcher, positions, self.batching.workers)

    def steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        self.epoch = epoch
        if self.batching.workers.processes and (outline := _outline(self.dataset)) != self._outline:
            self.close()  # A hook has changed the dataset, and the workers have the old one.
            self._outline = outline
        for number in range(epoch * len(self) + start, (epoch + 1) * len(self)):
            if self._reader is None or self._next != number:
                self.close()
                self._reader = self._read(itertools.count(number))
            self._next = number + 1
            yield next(self._reader)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        reader = self._read(iter(range(epoch * len(self), (epoch + 1) * len(self))))
        try:
            for step in reader:
                yield from (batch.data for batch in step.micro_batches)
            self.epoch = epoch + 1
        finally:
            reader.close()

    def signature(self) -> dict[str, Any]:
        return {"the length of data.train": len(self.dataset), **self.batching.signature()}

    def describe(self) -> str:
        samples, fetcher = len(self.dataset), self.fetcher
        text = f"{samples} samples, {fetcher.steps_per_pass} steps a pass"
        if self.batching.packing:
            return f"{text} of {fetcher.size} packs"
        left_out = len(fetcher.order) - fetcher.steps_per_pass * fetcher.size
        text += f" of {min(fetcher.size, len(fetcher.order))} samples"
        return text + (f"; each pass leaves out {left_out}, which fill no whole step" if left_out > 0 else "")

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None
