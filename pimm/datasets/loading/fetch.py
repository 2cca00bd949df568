"""Loads one step of a dataset with an index.

A step is a pure function of its pass and its number, so a worker needs nothing but those two, and a resume is a seek.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from pimm.datasets import tally
from pimm.datasets.loading.ahead import ReadAhead
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.feed import Batching
from pimm.datasets.loading.joining import join
from pimm.datasets.loading.order import Order, ShuffledOrder
from pimm.datasets.loading.samples import SampleLoader
from pimm.datasets.mix import is_mixed
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import derive_seed, seed_at, seed_host


def split_evenly(size: int, parts: int, part: int, unit: int = 1) -> range:
    """Share number `part` of range(size), cut into `parts` runs of whole units that differ by one unit at most."""
    each, extra = divmod(-(-size // unit), parts)
    start = part * each + min(part, extra)
    return range(min(start * unit, size), min((start + each + (part < extra)) * unit, size))


class StepFetcher:
    """Loads this rank's part of the step at (pass, number)."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset, self.length = dataset, len(dataset)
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
        self._ahead = ReadAhead()
        self._pass_index = -1
        self._sample_base = self._collate_base = 0

    def use(self, dataset: Any) -> None:
        """Take the dataset as hooks have left it. Positions would lose their meaning if its length changed."""
        if len(dataset) != self.length:
            raise ConfigError(
                f"data.train had {self.length} samples when the run began, and now has {len(dataset)}. Its length "
                "fixes the order and the schedule, so keep it constant, and change what the indices stand for."
            )
        if dataset is not self.dataset and self.batching.packing is None and hasattr(dataset, "make_order"):
            self.order = dataset.make_order(self.batching.seed)
        self.dataset = self.samples.dataset = dataset

    def __call__(self, position: tuple[int, int]) -> Step:
        pass_index, number = position
        batching = self.batching
        if pass_index != self._pass_index:
            self._begin_pass(pass_index)
        if batching.packing and number == 0 and batching.ranks.rank == 0:
            batching.packing.begin_pass()
        self._ahead.advance(self.dataset, self._own_indices, number, self.steps_per_pass)
        first = number * self.size
        slots: Sequence[Any] = self.order.slots(pass_index, first, min(first + self.size, len(self.order)))
        mixed = is_mixed(batching.mix_prob, batching.seed, pass_index, number)
        parts = batching.accumulation * batching.ranks.size
        micro_batches = []
        for part in range(batching.ranks.rank, parts, batching.ranks.size):
            share = split_evenly(len(slots), parts, part, 1 + mixed)
            if not share and not split_evenly(len(slots), parts, part - batching.ranks.rank, 1 + mixed):
                break  # Empty on every rank.
            loaded = self._load(slots[share.start : share.stop], first + share.start, mixed)
            micro_batches += loaded or [self._filler(pass_index, mixed)]
        return Step(micro_batches, sum(map(len, slots)) if batching.packing else len(slots), tally.collect())

    def _own_indices(self, number: int) -> list[int]:
        """The samples that this rank will load for a step of the current pass."""
        first, ranks = number * self.size, self.batching.ranks
        slots: Sequence[Any] = self.order.slots(self._pass_index, first, min(first + self.size, len(self.order)))
        parts = self.batching.accumulation * ranks.size
        shares = (split_evenly(len(slots), parts, part) for part in range(ranks.rank, parts, ranks.size))
        own = [slots[place] for share in shares for place in share]
        return list(chain.from_iterable(own)) if self.batching.packing else own

    def _begin_pass(self, pass_index: int) -> None:
        self._pass_index = pass_index
        self._sample_base = derive_seed(self.batching.seed, "sample", pass_index)
        self._collate_base = derive_seed(self.batching.seed, "collate", pass_index)
        if hasattr(self.dataset, "set_epoch"):
            seed_host(self._collate_base)
            self.dataset.set_epoch(pass_index)

    def _load(self, slots: Sequence[Any], first: int, mixed: bool) -> list[MicroBatch]:
        ids: Sequence[Any]
        if self.batching.packing is None:
            # An order of the dataset's own may repeat an index within a pass, and each visit deserves its own seed.
            positions = slots if type(self.order) is ShuffledOrder else range(first, first + len(slots))
            ids, samples = self.samples.load(slots, self._sample_base, positions) if slots else ([], [])
        else:
            loaded = [self.samples.load(pack, self._sample_base, pack, replace=False) for pack in slots]
            admitted = [[pair for pair in zip(*pack, strict=True) if pair[1] is not None] for pack in loaded]
            ids, samples = ([[pair[part] for pair in pack] for pack in admitted if pack] for part in (0, 1))
        if not samples:
            return []
        seed_host(seed_at(self._collate_base, first))
        return join(self.batching, ids, samples, mixed)

    def _filler(self, pass_index: int, mixed: bool) -> MicroBatch:
        """A batch that counts for nothing, so that a rank with an empty share still joins the collectives."""
        counted, width = tally.collect(), min(self.batching.per_rank, 2)
        for first in range(0, len(self.order), width):
            slots = self.order.slots(pass_index, first, min(first + width, len(self.order)))
            if batches := self._load(slots, first, mixed):
                tally.collect()
                for event in counted:
                    tally.count(*event)
                return MicroBatch(batches[0].data, (), 0)
        raise SampleError("No sample of data.train could be loaded.")
