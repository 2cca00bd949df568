"""Loads one step of a dataset with an index.

A step is a pure function of its pass over the data and its number in that pass, both from 0. So a worker needs nothing
but those two, and a resume is a seek. A slot is the index of one sample or, under packing, the indices of one pack.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from pimm.datasets import tally
from pimm.datasets.loading.ahead import ReadAhead
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.buckets import BucketOrder
from pimm.datasets.loading.feed import Batching
from pimm.datasets.loading.joining import join
from pimm.datasets.loading.order import Order, ShuffledOrder, split_evenly
from pimm.datasets.loading.samples import SampleLoader
from pimm.datasets.mix import is_mixed
from pimm.datasets.protocol import shapes_of
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import derive_seed, seed_at, seed_host


class StepFetcher:
    """Loads this rank's part of the step at (pass, number)."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.dataset = dataset
        self.dataset_length = len(dataset)
        self.batching = batching
        self.slots_per_step = batching.batch_size * batching.accumulation
        admit = batching.packing.admit if batching.packing else None
        self.sample_loader = SampleLoader(dataset, batching.max_bad_samples, admit)
        self.order: Order
        if batching.packing is not None:
            self.order = batching.packing.order()
        elif hasattr(dataset, "make_order"):
            self.order = dataset.make_order(batching.seed)
        else:
            self.order = ShuffledOrder(len(dataset), batching.seed)
        slots = len(self.order)
        self.steps_per_pass = (
            math.ceil(slots / self.slots_per_step) if batching.packing else max(slots // self.slots_per_step, 1)
        )
        self.buckets = self._bucket_order()
        if self.buckets is not None:
            self.steps_per_pass = self.buckets.steps_per_pass
        self._ahead = ReadAhead()
        self._pass_index = -1
        self._sample_base = self._collate_base = 0

    def _bucket_order(self) -> BucketOrder | None:
        """What takes the place of `order` where the samples have different shapes."""
        if self.batching.packing is not None or (shapes := shapes_of(self.dataset)) is None:
            return None
        if type(self.order) is not ShuffledOrder:
            raise ConfigError(
                "data.train has buckets and also an order of its own, as a blend does. Remove one. To see a dataset "
                "more often, name it several times in a ConcatDataset."
            )
        return BucketOrder(shapes, self.slots_per_step, self.batching.seed)

    def bucket_signature(self) -> dict[str, int]:
        return {} if self.buckets is None else {"buckets": self.buckets.digest()}

    def _slots(self, pass_index: int, number: int) -> Sequence[Any]:
        """The slots of a step, over all ranks."""
        if self.buckets is not None:
            return self.buckets.indices(pass_index, number)
        first = number * self.slots_per_step
        return self.order.slots(pass_index, first, min(first + self.slots_per_step, len(self.order)))

    def use(self, dataset: Any) -> None:
        """Take the dataset as hooks have left it. Positions would lose their meaning if its length changed."""
        if len(dataset) != self.dataset_length:
            raise ConfigError(
                f"data.train had {self.dataset_length} samples when the run began, and now has {len(dataset)}. Its "
                "length fixes the order and the schedule, so keep it constant, and change what the indices stand for."
            )
        if dataset is not self.dataset and self.batching.packing is None and hasattr(dataset, "make_order"):
            self.order = dataset.make_order(self.batching.seed)
        self.dataset = self.sample_loader.dataset = dataset
        if self.buckets is not None:
            self.buckets = self._bucket_order()
            if self.buckets is None or self.buckets.steps_per_pass != self.steps_per_pass:
                raise ConfigError("The buckets of data.train have changed. They fix the schedule, so keep them.")

    def __call__(self, position: tuple[int, int]) -> Step:
        pass_index, number = position
        batching = self.batching
        if pass_index != self._pass_index:
            self._begin_pass(pass_index)
        if batching.packing and number == 0 and batching.ranks.rank == 0:
            batching.packing.begin_pass()
        self._ahead.advance(self.dataset, self._indices_of_rank, number, self.steps_per_pass)
        first = number * self.slots_per_step
        slots = self._slots(pass_index, number)
        mixed = is_mixed(batching.mix_prob, batching.seed, pass_index, number)
        micro_batches = []
        for share in self._shares_of_rank(len(slots), mixed):
            loaded = self._load(slots[share.start : share.stop], first + share.start, mixed)
            micro_batches += loaded or [self._filler(pass_index, number, mixed)]
        step = Step(micro_batches, sum(map(len, slots)) if batching.packing else len(slots), tally.collect())
        if self.buckets is not None:
            step.weight = len(slots) / self.slots_per_step
        return step

    def _shares_of_rank(self, slots: int, mixed: bool) -> Iterator[range]:
        """The places, among a step's `slots`, of each of this rank's micro-batches. One may be empty."""
        ranks = self.batching.ranks
        parts = self.batching.accumulation * ranks.size
        unit = 2 if mixed else 1  # A pair that is merged stays together.
        for first_part in range(0, parts, ranks.size):
            share = split_evenly(slots, parts, first_part + ranks.rank, unit)
            if not share and not split_evenly(slots, parts, first_part, unit):
                return  # Empty on every rank.
            yield share

    def _indices_of_rank(self, number: int) -> list[int]:
        """The samples that this rank will load for a step of the current pass."""
        slots = self._slots(self._pass_index, number)
        mixed = is_mixed(self.batching.mix_prob, self.batching.seed, self._pass_index, number)
        taken = [slots[place] for share in self._shares_of_rank(len(slots), mixed) for place in share]
        return list(chain.from_iterable(taken)) if self.batching.packing else taken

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
            # A bad sample of a bucket is left out, since its replacement might have another shape.
            ids, samples = self.sample_loader.load(slots, self._sample_base, positions, replace=self.buckets is None)
        else:
            ids, samples = self._load_packs(slots)
        if not samples:
            return []
        seed_host(seed_at(self._collate_base, first))
        return join(self.batching, ids, samples, mixed)

    def _load_packs(self, packs: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[list[Any]]]:
        """Each pack's ids and samples, without those that failed or were not admitted, and without empty packs."""
        ids_by_pack = []
        samples_by_pack = []
        for pack in packs:
            ids, samples = self.sample_loader.load(pack, self._sample_base, pack, replace=False)
            admitted = [place for place, sample in enumerate(samples) if sample is not None]
            if admitted:
                ids_by_pack.append([ids[place] for place in admitted])
                samples_by_pack.append([samples[place] for place in admitted])
        return ids_by_pack, samples_by_pack

    def _filler(self, pass_index: int, number: int, mixed: bool) -> MicroBatch:
        """A batch that counts for nothing, so that a rank with an empty share still joins the collectives."""
        counted = tally.collect()
        for first, slots in self._filler_candidates(pass_index, number):
            if batches := self._load(slots, first, mixed):
                tally.collect()
                for event in counted:
                    tally.count(*event)
                return MicroBatch(batches[0].data, (), 0)
        raise SampleError("No sample of data.train could be loaded.")

    def _filler_candidates(self, pass_index: int, number: int) -> Iterator[tuple[int, Sequence[Any]]]:
        """Short runs of slots that can be joined, each with its position. Buckets begin with this step's."""
        width = min(self.batching.per_rank, 2)
        if self.buckets is None:
            for first in range(0, len(self.order), width):
                yield first, self.order.slots(pass_index, first, min(first + width, len(self.order)))
        else:
            for other in chain(range(number, self.steps_per_pass), range(number)):
                yield other * self.slots_per_step, self._slots(pass_index, other)[:width]
