"""The loader's stage for `data.packing`."""

import hashlib
import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pimm.datasets import tally
from pimm.datasets.collate import Collate, collate_fn
from pimm.datasets.loading.batches import Stream
from pimm.datasets.loading.order import ShuffledOrder
from pimm.datasets.packing.epochs import DROPPED, PackedOrder
from pimm.datasets.packing.formats import SampleFormat, Splits
from pimm.datasets.packing.lengths import FAILED, Lengths, ceiling, measure_lengths
from pimm.datasets.packing.parts import Items, PartIndex
from pimm.datasets.packing.settings import AUTO, PackingSettings
from pimm.datasets.packing.stream import PackedStream
from pimm.datasets.protocol import is_stream, sample_name
from pimm.utils.errors import ConfigError
from pimm.utils.packed import round_up

logger = logging.getLogger("pimm")

_CAPACITY_MULTIPLE = 64


def build_packing(
    cfg: Mapping[str, Any],
    dataset: Any,
    collate: Collate,
    seed: int,
    packs_per_step: int = 1,
    max_bad_samples: float = math.inf,
) -> "PackingStage":
    """The stage for `data.packing = cfg`. All ranks must call its `order` together."""
    settings = PackingSettings.from_config(cfg)
    if settings.capacity == AUTO and is_stream(dataset):
        raise ConfigError(
            "data.packing.capacity='auto' measures every sample, which a stream rules out. Give a number."
        )
    size = getattr(collate, "packed_sequence_size", -1)
    if size not in (-1, settings.capacity):
        raise ConfigError(
            f"The encoder's packed_sequence_size={size} differs from data.packing.capacity={settings.capacity}. "
            "Leave packed_sequence_size out."
        )
    return PackingStage(dataset, SampleFormat(collate, settings), seed, packs_per_step, max_bad_samples)


def unpacked_collate(cfg: Mapping[str, Any], collate: Collate) -> Collate:
    """The collate for held-out data in a run with `data.packing = cfg`.

    It pads the token dicts that training packs, and splits documents where training does.
    """
    settings = PackingSettings.from_config(cfg)
    if collate is collate_fn:
        return SampleFormat(collate, settings)
    if isinstance(collate, Splits):
        return collate.splitting_at(settings.split_length)
    return collate


class PackingStage:
    """Implements `pimm.datasets.loading.batches.Packing`."""

    def __init__(
        self, dataset: Any, format: SampleFormat, seed: int, packs_per_step: int, max_bad_samples: float
    ) -> None:
        self.dataset = dataset
        self.format = format
        self.settings = format.settings
        self.seed = seed
        self.packs_per_step = packs_per_step
        self.max_bad_samples = max_bad_samples
        self._order: PackedOrder | None = None

    def order(self) -> PackedOrder:
        if self._order is None:
            self._order = self._plan()
            self._describe(self._order)
        return self._order

    def _plan(self) -> PackedOrder:
        dataset = self.dataset
        lengths = measure_lengths(dataset, self.format, self.max_bad_samples)
        items = Items(len(dataset), lengths.further[:, 0].copy())
        rooms = self._rooms(lengths, items)
        has_order = hasattr(dataset, "make_order")
        source = dataset.make_order(self.seed) if has_order else ShuffledOrder(len(dataset), self.seed)
        return PackedOrder(source, rooms, self.format.capacity, self.seed, self.settings.tolerance, items)

    def _describe(self, order: PackedOrder) -> None:
        steps = math.ceil(len(order) / self.packs_per_step)
        logger.info(
            f"Packing: {order.samples} samples an epoch in {len(order)} packs of {order.capacity}, "
            f"{order.fill:.1%} full. batch_size counts packs, so a step holds "
            f"{order.samples / steps:.1f} samples on average."
        )
        if len(owners := order.items.owners):
            split = len(np.unique(owners))
            logger.info(f"Packing: {split} long samples are split, and count as their {split + len(owners)} parts.")

    def _rooms(self, lengths: Lengths, items: Items) -> np.ndarray:
        """The room to plan for each item. With capacity="auto" this also sets the capacity."""
        seen, bound = (np.concatenate([column, lengths.further[:, 1]]) for column in lengths.first.T)
        is_random = (bound > seen).any() and self.settings.length_margin is None
        if is_random:
            bound = np.minimum(bound, ceiling(seen) or bound)
        if self.settings.capacity == AUTO and bound.max() > self.settings.min_capacity:
            self.format.capacity = round_up(int(bound.max()), _CAPACITY_MULTIPLE)
        capacity = self.format.capacity
        # A sample that failed keeps a place, so that the loader meets it and follows data.max_bad_samples.
        rooms = np.where(seen == FAILED, 1, np.minimum(bound, capacity))
        if is_random:
            margin = rooms[seen > 0].sum() / max(np.minimum(seen, capacity)[seen > 0].sum(), 1) - 1
            logger.info(
                f"Lengths are random, so packs are planned with {max(margin, 0):.0%} of room beyond the longest draws "
                "seen. data.packing.length_margin sets that share."
            )
        is_too_long = seen > capacity
        if is_too_long.any():
            self._report_overflow(seen, is_too_long, items)
            rooms[is_too_long] = DROPPED if self.settings.overflow == "drop" else capacity
        return rooms

    def _report_overflow(self, seen: np.ndarray, is_too_long: np.ndarray, items: Items) -> None:
        overflow = self.settings.overflow
        longest = int(seen.max())
        name = sample_name(self.dataset, items.index_of(int(seen.argmax())))
        summary = f"{np.count_nonzero(is_too_long)} of {len(seen)} samples are too long"
        if overflow == "error" or (overflow == "drop" and is_too_long.all()):
            raise ConfigError(f"{summary}. {self.format.overflow_error(name, longest, self.format.capacity)}")
        fate = "dropped" if overflow == "drop" else "truncated"
        logger.warning(f"{summary} for a pack, and are {fate}. The longest is {name}, at {longest}.")

    def begin_pass(self) -> None:
        if dropped := self.order().dropped:
            tally.count("dropped_samples", dropped)

    def admit(self, index: int, sample: Any) -> Any:
        order = self.order()
        sample = self.format.prepare(sample)
        if len(order.items.owners) and order.items.count_parts(index) > 1:
            sample = self._part(index, sample, order.items.count_parts(index))
        room = int(order.rooms[order.items.item_of(index)])
        if self.format.length(sample) <= room:
            return sample
        return self.format.fit(sample, sample_name(self.dataset, index), room)

    def _part(self, index: int, sample: Any, planned: int) -> Any:
        parts = self.format.parts(sample)
        if len(parts) != planned:
            raise ConfigError(
                f"Sample {sample_name(self.dataset, index)} has {len(parts)} parts, but {planned} were planned. "
                "If the data changed, set data.packing.cache=False."
            )
        return parts[index.part if isinstance(index, PartIndex) else 0]

    def stream(self, source: Stream, rank: int = 0) -> PackedStream:
        return PackedStream(source, self.format, self.seed, self.packs_per_step, self.max_bad_samples, rank)

    def length(self, sample: Any) -> int:
        return self.format.length(sample)

    def collate(self, packs: list[list[Any]], ids: list[list[Any]]) -> Any:
        return self.format.collate_packs(packs)

    def signature(self) -> dict[str, Any]:
        signature: dict[str, Any] = {
            "packing_capacity": self.format.capacity,
            "packing_overflow": self.settings.overflow,
            "packing_tolerance": self.settings.tolerance,
        }
        if self._order is None:
            signature["packing_buffer_size"] = self.settings.buffer_size
        else:
            signature["packing_lengths"] = hashlib.blake2b(self._order.rooms.data, digest_size=8).hexdigest()
        return signature
