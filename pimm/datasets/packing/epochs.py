"""The packs of every epoch over an indexed dataset, as a pure function of the seed and the epoch.

The lengths are packed once, which fixes the number of packs. Each epoch shuffles the packs and puts the samples of each
length in that length's places, in the dataset's own order, so reads stay about as local as they are without packing.
Where few samples share a length, that alone would repeat the same packs, so neighbouring packs also trade samples.
"""

import random
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pimm.datasets.loading.order import Order, ShuffledOrder, permutation
from pimm.datasets.packing.packer import CHUNK, TOLERANCE, Histogram, chunks
from pimm.datasets.packing.parts import Items
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed

DROPPED = -1

_FEW_TIES = 16
_TRADING_PACKS = 16
_TRADING_ROUNDS = 16
_OFFERED = 5  # The samples of a pack that one trade may move.
_SUBSETS = np.arange(2**_OFFERED)[:, None] >> np.arange(_OFFERED) & 1


class _Draw(NamedTuple):
    """The items of an epoch that are not dropped, in the source's order, their rooms, and the number dropped."""

    items: np.ndarray
    rooms: np.ndarray
    dropped: int


class _EpochPlan(NamedTuple):
    """An epoch's items pack by pack, and where each pack starts among them."""

    epoch: int
    items: np.ndarray
    starts: np.ndarray


class _Block(NamedTuple):
    """Neighbouring packs that have traded with one another."""

    epoch: int
    number: int
    packs: list[list[int]]


class PackedOrder:
    """An `Order` of packs. `rooms` has the room planned for each item, or `DROPPED`. By default an item is a sample."""

    def __init__(
        self,
        source: Order,
        rooms: np.ndarray,
        capacity: int,
        seed: int,
        tolerance: float = TOLERANCE,
        items: Items | None = None,
    ) -> None:
        self.source = source
        self.rooms = rooms
        self.capacity = capacity
        self.seed = seed
        self.items = items or Items(len(rooms), np.zeros(0, dtype=np.int64))
        # Planning is bound by memory, so whatever has an entry for each sample is kept in a narrow type.
        self._narrow_rooms = rooms.astype(np.int16 if capacity < 2**15 else np.int64, copy=False)
        self._first_draw: _Draw | None = self._draw(0)
        self.dropped = self._first_draw.dropped
        self._histogram = histogram = Histogram(self._first_draw.rooms)

        pack_numbers = histogram.pack_numbers(capacity, tolerance)
        falling_rooms = np.repeat(histogram.sizes.astype(self._narrow_rooms.dtype), histogram.counts)
        self._rooms_by_pack = falling_rooms[np.argsort(pack_numbers, kind="stable")]
        self._pack_sizes = np.bincount(pack_numbers)
        self.samples = len(pack_numbers)
        self.fill = float(histogram.sizes @ histogram.counts.astype(float)) / len(self) / capacity
        self._trades = self.samples < _FEW_TIES * len(histogram.sizes)
        self._epoch_plan: _EpochPlan | None = None
        self._block: _Block | None = None

    def __len__(self) -> int:
        return len(self._pack_sizes)

    def slots(self, epoch: int, start: int, stop: int) -> list[list[int]]:
        packs = []
        for number in range(start, min(stop, len(self))):
            block, place = divmod(number, _TRADING_PACKS)
            packs.append([self.items.index_of(item) for item in self._packs_of(epoch, block)[place]])
        return packs

    def _draw(self, epoch: int) -> _Draw:
        indices: np.ndarray = np.empty(len(self.source), np.int32 if len(self.rooms) < 2**31 else np.int64)
        read = self.source.indices if type(self.source) is ShuffledOrder else self.source.slots
        for number, chunk in enumerate(chunks(indices)):
            chunk[:] = read(epoch, number * CHUNK, number * CHUNK + len(chunk))
        items = self.items.with_further_parts(indices, derive_seed(self.seed, "parts", epoch))
        rooms = self._narrow_rooms[items]
        is_kept = rooms != DROPPED
        if is_kept.all():
            return _Draw(items, rooms, 0)
        return _Draw(items[is_kept], rooms[is_kept], int(np.count_nonzero(~is_kept)))

    def _longest_first(self, epoch: int) -> np.ndarray:
        """The items of an epoch by falling room, and in the source's order within each room."""
        draw = self._first_draw if epoch == 0 else None
        self._first_draw = None
        draw = draw or self._draw(epoch)
        drawn = Histogram(draw.rooms)
        planned = self._histogram
        if not (np.array_equal(drawn.sizes, planned.sizes) and np.array_equal(drawn.counts, planned.counts)):
            raise ConfigError(
                f"data.packing needs the same samples in every pass, but pass {epoch} of the dataset's make_order "
                "draws others. Make it a shuffle of one fixed list of indices."
            )
        ordered = np.empty_like(draw.items)
        for chunk, places in zip(chunks(draw.items), planned.places(chunks(draw.rooms)), strict=True):
            ordered[places] = chunk
        return ordered

    def _rooms_of(self, packs: np.ndarray) -> Iterator[np.ndarray]:
        """The rooms in these packs, end to end, a chunk at a time."""
        ends = np.cumsum(self._pack_sizes)
        step = max(CHUNK * len(self) // self.samples, 1)
        for start in range(0, len(packs), step):
            chunk = packs[start : start + step]
            sizes = self._pack_sizes[chunk]
            yield self._rooms_by_pack[np.repeat(ends[chunk] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())]

    def _plan(self, epoch: int) -> _EpochPlan:
        plan = self._epoch_plan
        if plan is not None and plan.epoch == epoch:
            return plan
        plan = self._epoch_plan = None  # Freed before the next plan takes its memory.
        items = self._longest_first(epoch)
        shuffled = np.argsort(permutation(len(self), derive_seed(self.seed, "packs", epoch)))
        placed = np.concatenate([items[places] for places in self._histogram.places(self._rooms_of(shuffled))])
        starts = np.concatenate([[0], np.cumsum(self._pack_sizes[shuffled])])
        plan = self._epoch_plan = _EpochPlan(epoch, placed, starts)
        return plan

    def _packs_of(self, epoch: int, number: int) -> list[list[int]]:
        block = self._block
        if block is not None and (block.epoch, block.number) == (epoch, number):
            return block.packs
        plan = self._plan(epoch)
        edges = plan.starts[number * _TRADING_PACKS : (number + 1) * _TRADING_PACKS + 1].tolist()
        packs = [plan.items[start:stop].tolist() for start, stop in pairwise(edges)]
        if self._trades:
            self._mix(packs, random.Random(derive_seed(self.seed, "trades", epoch, number)))
        self._block = _Block(epoch, number, packs)
        return packs

    def _mix(self, packs: list[list[int]], draws: random.Random) -> None:
        """Pair the packs at random, again and again, until each has traded or the rounds run out."""
        traded: set[int] = set()
        for _ in range(_TRADING_ROUNDS):
            partners = sorted(range(len(packs)), key=lambda _: draws.random())
            for one, other in zip(partners[::2], partners[1::2], strict=False):
                if not traded >= {one, other} and self._trade(packs[one], packs[other], draws):
                    traded |= {one, other}

    def _trade(self, one: list[int], other: list[int], draws: random.Random) -> bool:
        """Swap a random pair of subsets, if any leaves both packs within capacity and not empty."""
        given_rooms, spare_in_one = self._offer(one, draws)
        taken_rooms, spare_in_other = self._offer(other, draws)
        gain = taken_rooms[None, :] - given_rooms[:, None]
        allowed = (gain <= spare_in_one) & (-gain <= spare_in_other)
        allowed[np.ix_([0, -1], [0, -1])] = False  # Nothing or everything on both sides.
        options = np.argwhere(allowed)
        if not len(options):
            return False
        given, taken = options[int(draws.random() * len(options))].tolist()
        kept, leaving = _split(one, given)
        staying, coming = _split(other, taken)
        one[:] = kept + coming
        other[:] = staying + leaving
        return True

    def _offer(self, pack: list[int], draws: random.Random) -> tuple[np.ndarray, int]:
        """Shuffles `pack`. Returns the room of each subset of its first few items, and its spare room."""
        pack.sort(key=lambda _: draws.random())
        rooms = self.rooms[pack]
        offered = min(len(pack), _OFFERED)
        return _SUBSETS[: 2**offered, :offered] @ rooms[:offered], self.capacity - int(rooms.sum())


def _split(pack: list[int], subset: int) -> tuple[list[int], list[int]]:
    """The items whose bit in `subset` is clear, and those whose bit is set."""
    sides: tuple[list[int], list[int]] = ([], [])
    for bit, item in enumerate(pack):
        sides[subset >> bit & 1].append(item)
    return sides
