"""Position is the only state: which samples come when is a pure function of the seed, the pass and the position.

The shuffle is built from integer arithmetic alone, so it does not change with the version of NumPy or torch. Up to
2**18 samples are sorted by a hash. Beyond that a Feistel network maps each position on demand, in constant memory.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pimm.utils.seeding import derive_seed

_SORT_LIMIT = 2**18
_BLOCK = 2**14
_FEISTEL_ROUNDS = 6


class Order(Protocol):
    """The slots of a pass. A slot fills one place in a batch: a sample's index or, under packing, a list of them.

    A dataset that wants another order than a plain shuffle returns one from `make_order(seed)`.
    """

    def __len__(self) -> int:
        """The number of slots, the same in every pass."""

    def slots(self, epoch: int, start: int, stop: int) -> Sequence[int] | Sequence[Sequence[int]]:
        """Slots `start` to `stop` of pass `epoch`, as Python integers."""


def _mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64, on uint64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permutation(size: int, seed: int) -> np.ndarray:
    """A whole permutation of range(size), int64, for a seed from `derive_seed`."""
    return np.argsort(_mix(np.arange(size, dtype=np.uint64) + np.uint64(seed)))


def permute(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a permutation of range(size) sends `positions`, without building all of it."""
    side = np.uint64(math.isqrt(max(size - 1, 3)) + 1)
    shift = np.uint64(32)
    keys = [np.uint64(derive_seed(seed, turn)) for turn in range(_FEISTEL_ROUNDS)]

    def network(values: np.ndarray) -> np.ndarray:
        """A permutation of the smallest square that holds range(size)."""
        left = values // side
        right = values - left * side
        for key in keys:
            total = left + ((_mix(right + key) >> shift) * side >> shift)
            left, right = right, np.minimum(total, total - side)  # Modulo `side`: below it, the difference wraps.
        return left * side + right

    values = network(np.asarray(positions, dtype=np.uint64))
    while len(outside := np.flatnonzero(values >= size)):  # Walk on until each value is back in range.
        values[outside] = network(values[outside])
    return values.astype(np.int64)


def split_evenly(size: int, parts: int, part: int, unit: int = 1) -> range:
    """Share number `part` of range(size), cut into `parts` runs of whole units that differ by one unit at most."""
    each, extra = divmod(-(-size // unit), parts)
    start = part * each + min(part, extra)
    return range(min(start * unit, size), min((start + each + (part < extra)) * unit, size))


class ShuffledOrder:
    """Every index once a pass, in a new order each time."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self._window = (-1, 0, np.empty(0, dtype=np.int64))

    def __len__(self) -> int:
        return self.size

    def slots(self, epoch: int, start: int, stop: int) -> list[int]:
        return self.indices(epoch, start, stop).tolist()

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """`slots`, as an array that must not be changed."""
        stop = min(stop, self.size)
        held_epoch, first, indices = self._window
        if held_epoch != epoch or start < first or stop > first + len(indices):
            seed = derive_seed(self.seed, "order", epoch)
            if self.size <= _SORT_LIMIT:
                first = 0
                indices = permutation(self.size, seed)
            else:
                positions = np.arange(start, min(max(stop, start + _BLOCK), self.size))
                first = start
                indices = permute(positions, self.size, seed)
            self._window = (epoch, first, indices)
        return indices[start - first : stop - first]
