"""The loader's stage for `data.packing`."""

import hashlib
import logging
import math
from typing import Any

import numpy as np

from pimm.datasets import tally
from pimm.datasets.collate import collate_fn
from pimm.datasets.loading.batches import Stream
from pimm.datasets.loading.order import ShuffledOrder
from pimm.datasets.packing.epochs import DROPPED, PackedOrder
from pimm.datasets.packing.formats import SampleFormat
from pimm.datasets.packing.lengths import FAILED, ceiling, measure_lengths
from pimm.datasets.packing.settings import PackingSettings
from pimm.datasets.packing.stream import PackedStream
from pimm.datasets.protocol import sample_name
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")


def build_packing(
    cfg: Any, dataset: Any, collate: Any, seed: int, packs_per_step: int = 1, max_bad_samples: float = math.inf
) -> "PackingStage":
    """The stage for `data.packing = cfg`. All ranks must call its `order` together."""
    format = SampleFormat(collate, PackingSettings.from_config(cfg))
    return PackingStage(dataset, format, seed, packs_per_step, max_bad_samples)


def unpacked_collate(cfg: Any, collate: Any) -> Any:
    """The collate for held-out data in a run with `data.packing = cfg`. It pads the token dicts that training packs."""
    return SampleFormat(collate, PackingSettings.from_config(cfg)) if collate is collate_fn else collate


class PackingStage:
    """Implements `pimm.datasets.loading.batches.Packing`."""

    def __init__(
        self, dataset: Any, format: SampleFormat, seed: int, packs_per_step: int, max_bad_samples: float
    ) -> None:
        self.dataset, self.format, self.seed = dataset, format, seed
        self.settings = format.settings
        self.packs_per_step, self.max_bad_samples = packs_per_step, max_bad_samples
        self._order: PackedOrder | None = None

    def order(self) -> PackedOrder:
        if self._order is None:
            dataset, seed = self.dataset, self.seed
            rooms = self._rooms(measure_lengths(dataset, self.format, self.max_bad_samples))
            source = dataset.make_order(seed) if hasattr(dataset, "make_order") else ShuffledOrder(len(dataset), seed)
            self._order = order = PackedOrder(source, rooms, self.settings.capacity, seed, self.settings.tolerance)
            logger.info(
                f"Packing: {order.samples} samples a pass in {len(order)} packs of {self.settings.capacity}, "
                f"{order.fill:.1%} full. batch_size counts packs, so a step holds "
                f"{order.samples / math.ceil(len(order) / self.packs_per_step):.1f} samples on average."
            )
        return self._order

    def _rooms(self, lengths: np.ndarray) -> np.ndarray:
        """The room to plan for each sample."""
        (seen, bound), capacity, overflow = lengths.T, self.settings.capacity, self.settings.overflow
        if (bound > seen).any() and self.settings.length_margin is None:
            bound = np.minimum(bound, ceiling(seen) or capacity)
            margin = bound[seen > 0].sum() / max(np.minimum(seen, capacity)[seen > 0].sum(), 1) - 1
            logger.info(
                f"Lengths are random, so packs are planned with {max(margin, 0):.0%} of room beyond the longest draws "
                "seen. data.packing.length_margin sets that share."
            )
        # A sample that failed keeps a place, so that the loader meets it and follows data.max_bad_samples.
        rooms = np.where(seen == FAILED, 1, np.minimum(bound, capacity))
        if len(long := np.flatnonzero(seen > capacity)):
            longest = int(seen.argmax())
            name, summary = sample_name(self.dataset, longest), f"{len(long)} of {len(seen)} samples are too long"
            if overflow == "error" or (overflow == "drop" and len(long) == len(seen)):
                error = self.format.overflow_error(name, int(seen[longest]), capacity)
                raise ConfigError(f"{summary}. {error}")
            fate = "dropped" if overflow == "drop" else "truncated"
            logger.warning(f"{summary} for a pack, and are {fate}. The longest is {name}, at {seen[longest]}.")
            rooms[long] = DROPPED if overflow == "drop" else capacity
        return rooms

    def begin_pass(self) -> None:
        order = self.order()
        if dropped := len(order.source) - order.samples:
            tally.count("dropped_samples", dropped)

    def admit(self, index: int, sample: Any) -> Any:
        room = int(self.order().rooms[index])
        sample = self.format.prepare(sample)
        if self.format.length(sample) <= room:
            return sample
        return self.format.fit(sample, sample_name(self.dataset, index), room)

    def stream(self, source: Stream, rank: int = 0) -> PackedStream:
        return PackedStream(source, self.format, self.seed, self.packs_per_step, self.max_bad_samples, rank)

    def length(self, sample: Any) -> int:
        return self.format.length(sample)

    def collate(self, packs: list[list[Any]], ids: list[list[Any]]) -> Any:
        return self.format.collate_packs(packs)

    def signature(self) -> dict[str, Any]:
        fixed = {"packing_capacity": self.settings.capacity, "packing_overflow": self.settings.overflow}
        fixed["packing_tolerance"] = self.settings.tolerance
        if self._order is None:
            return fixed | {"packing_buffer_size": self.settings.buffer_size}
        return fixed | {"packing_lengths": hashlib.blake2b(self._order.rooms.data, digest_size=8).hexdigest()}
