"""The packs of every pass over an indexed dataset, as a pure function of the seed and the pass.

The lengths are packed once, which fixes the number of packs. Each pass shuffles the packs and puts the samples of each
length in that length's places, in the dataset's own order, so reads stay about as local as they are without packing.
Where few samples share a length, that alone would repeat the same packs, so neighbouring packs also trade samples.
"""

import random
from collections.abc import Iterator

import numpy as np

from pimm.datasets.loading.order import Order, ShuffledOrder, permutation
from pimm.datasets.packing.packer import CHUNK, TOLERANCE, Histogram, chunks
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed

DROPPED = -1
_FEW_TIES = 16
_TRADING_PACKS, _TRADING_ROUNDS, _OFFERED = 16, 16, 5
_SUBSETS = np.arange(2**_OFFERED)[:, None] >> np.arange(_OFFERED) & 1


class PackedOrder:
    """An `Order` of packs. `rooms` has the room planned for each index of `source`, or `DROPPED`."""

    def __init__(
        self, source: Order, rooms: np.ndarray, capacity: int, seed: int, tolerance: float = TOLERANCE
    ) -> None:
        self.source, self.rooms, self.capacity, self.seed = source, rooms, capacity, seed
        # Planning is bound by memory, so whatever has an entry for each sample is kept in a narrow type.
        self._narrow_rooms = rooms.astype(np.int16 if capacity < 2**15 else np.int64, copy=False)
        self._first_draw: tuple[np.ndarray, np.ndarray] | None = self._draw(0)
        self._histogram = histogram = Histogram(self._first_draw[1])
        numbers = histogram.pack_numbers(capacity, tolerance)
        places = np.argsort(numbers, kind="stable")
        self._layout = np.repeat(histogram.sizes.astype(self._narrow_rooms.dtype), histogram.counts)[places]  # By pack.
        self._sizes = np.bincount(numbers)
        self._packs, self.samples = len(self._sizes), len(numbers)
        self._trades = self.samples < _FEW_TIES * len(histogram.sizes)
        self._pass: tuple[int, np.ndarray, np.ndarray] | None = None
        self._block: tuple[tuple[int, int], list[list[int]]] | None = None
        self.fill = float(histogram.sizes @ histogram.counts.astype(float)) / self._packs / capacity

    def __len__(self) -> int:
        return self._packs

    def slots(self, epoch: int, start: int, stop: int) -> list[list[int]]:
        numbers = range(start, min(stop, self._packs))
        return [list(self._packs_of(epoch, number // _TRADING_PACKS)[number % _TRADING_PACKS]) for number in numbers]

    def _draw(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of a pass that are not dropped, in the source's order, and their rooms."""
        size = len(self.source)
        indices: np.ndarray = np.empty(size, np.int32 if len(self.rooms) < 2**31 else np.int64)
        read = self.source.indices if type(self.source) is ShuffledOrder else self.source.slots
        for number, own in enumerate(chunks(indices)):
            own[:] = read(epoch, number * CHUNK, number * CHUNK + len(own))
        rooms = self._narrow_rooms[indices]
        kept = rooms != DROPPED
        return (indices, rooms) if kept.all() else (indices[kept], rooms[kept])

    def _longest_first(self, epoch: int) -> np.ndarray:
        """The indices of a pass by falling room, and in the source's order within each room."""
        first, self._first_draw = self._first_draw, None
        indices, rooms = first if first is not None and epoch == 0 else self._draw(epoch)
        drawn, planned = Histogram(rooms), self._histogram
        if not (np.array_equal(drawn.sizes, planned.sizes) and np.array_equal(drawn.counts, planned.counts)):
            raise ConfigError(
                f"data.packing needs the same samples in every pass, but pass {epoch} of the dataset's make_order "
                "draws others. Make it a shuffle of one fixed list of indices."
            )
        ordered = np.empty_like(indices)
        for own, places in zip(chunks(indices), planned.places(chunks(rooms)), strict=True):
            ordered[places] = own
        return ordered

    def _rooms_of(self, packs: np.ndarray) -> Iterator[np.ndarray]:
        """The rooms in these packs, end to end, a chunk at a time."""
        ends, step = np.cumsum(self._sizes), max(CHUNK * self._packs // self.samples, 1)
        for start in range(0, len(packs), step):
            own = packs[start : start + step]
            sizes = self._sizes[own]
            yield self._layout[np.repeat(ends[own] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())]

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices pack by pack, and where each pack starts among them."""
        if (held := self._pass) is None or held[0] != epoch:
            self._pass = held = None  # Freed before the next plan takes its memory.
            indices = self._longest_first(epoch)
            shuffled = np.argsort(permutation(self._packs, derive_seed(self.seed, "packs", epoch)))
            placed = np.concatenate([indices[places] for places in self._histogram.places(self._rooms_of(shuffled))])
            self._pass = held = (epoch, placed, np.concatenate([[0], np.cumsum(self._sizes[shuffled])]))
        return held[1:]

    def _packs_of(self, epoch: int, block: int) -> list[list[int]]:
        if (held := self._block) is None or held[0] != (epoch, block):
            indices, starts = self._plan(epoch)
            edges = starts[block * _TRADING_PACKS : (block + 1) * _TRADING_PACKS + 1].tolist()
            packs = [indices[start:stop].tolist() for start, stop in zip(edges, edges[1:], strict=False)]
            if self._trades:
                self._mix(packs, random.Random(derive_seed(self.seed, "trades", epoch, block)))
            self._block = held = ((epoch, block), packs)
        return held[1]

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
        sums, spare = [], []
        for pack in (one, other):
            pack.sort(key=lambda _: draws.random())
            rooms = self.rooms[pack]
            offered = min(len(pack), _OFFERED)
            sums.append(_SUBSETS[: 2**offered, :offered] @ rooms[:offered])
            spare.append(self.capacity - int(rooms.sum()))
        gain = sums[1][None, :] - sums[0][:, None]
        allowed = (gain <= spare[0]) & (-gain <= spare[1])
        allowed[0, 0] = allowed[-1, 0] = allowed[0, -1] = allowed[-1, -1] = False
        if len(options := np.argwhere(allowed)):
            given, taken = options[int(draws.random() * len(options))].tolist()
            (kept, leaving), (staying, coming) = _split(one, given), _split(other, taken)
            one[:], other[:] = kept + coming, staying + leaving
        return len(options) > 0


def _split(pack: list[int], subset: int) -> tuple[list[int], list[int]]:
    """The samples whose bit in `subset` is clear, and those whose bit is set."""
    sides: tuple[list[int], list[int]] = ([], [])
    for bit, index in enumerate(pack):
        sides[subset >> bit & 1].append(index)
    return sides
