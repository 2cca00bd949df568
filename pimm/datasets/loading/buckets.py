"""The order of a dataset whose samples have different shapes. Each step takes its whole batch from one bucket.

A bucket holds the samples of one shape. Every pass has every sample once, so a bucket that fills no whole number of
steps gets short ones. A short step's gradient is scaled down in proportion, so that every sample weighs the same.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pimm.datasets.loading.order import ShuffledOrder, permutation, split_evenly
from pimm.utils.seeding import derive_seed

Shape = tuple[int, ...]


def group_by_shape(indices: Iterable[int], shapes: Sequence[Shape]) -> dict[Shape, list[int]]:
    """The `indices` of each shape, in the order in which the shapes first come."""
    groups: dict[Shape, list[int]] = {}
    for index in indices:
        groups.setdefault(shapes[index], []).append(index)
    return groups


class _Batch(NamedTuple):
    """A step's bucket, and its places in that bucket's shuffle."""

    shape: Shape
    places: range


class BucketOrder:
    """Which samples form each step: a pure function of the seed, the pass and the step's number.

    The run's first step is its largest, so that a lack of memory shows at once, and in `pimm check`.
    """

    def __init__(self, shapes: Sequence[Shape], step_size: int, seed: int) -> None:
        self.seed = seed
        self.size = len(shapes)
        groups = group_by_shape(range(self.size), shapes)
        self._members = {shape: np.array(indices) for shape, indices in groups.items()}
        self._shuffles = {
            shape: ShuffledOrder(len(indices), derive_seed(seed, "bucket", *shape)) for shape, indices in groups.items()
        }
        self._batches: list[_Batch] = []
        for shape, indices in groups.items():
            count = math.ceil(len(indices) / step_size)
            self._batches += [_Batch(shape, split_evenly(len(indices), count, part)) for part in range(count)]
        self.steps_per_pass = len(self._batches)
        self._epoch = -1
        self._sequence = np.empty(0, dtype=np.int64)

    def __len__(self) -> int:
        return self.size

    def shape(self, epoch: int, number: int) -> Shape:
        return self._batch(epoch, number).shape

    def indices(self, epoch: int, number: int) -> list[int]:
        """The samples of step `number` of pass `epoch`."""
        shape, places = self._batch(epoch, number)
        shuffled = self._shuffles[shape].indices(epoch, places.start, places.stop)
        return self._members[shape][shuffled].tolist()

    def digest(self) -> int:
        """A checksum of which sample is in which bucket."""
        checksum = 0
        for shape, indices in self._members.items():
            checksum = zlib.crc32(np.array([*shape, *indices], dtype="<i8").tobytes(), checksum)
        return checksum

    def _batch(self, epoch: int, number: int) -> _Batch:
        if epoch != self._epoch:
            self._sequence = self._sequence_of(epoch)
            self._epoch = epoch
        return self._batches[self._sequence[number]]

    def _sequence_of(self, epoch: int) -> np.ndarray:
        sequence = permutation(len(self._batches), derive_seed(self.seed, "bucket steps", epoch))
        if epoch == 0:
            sizes = np.array([math.prod(shape) * len(places) for shape, places in self._batches])
            largest = sizes[sequence].argmax()
            sequence[[0, largest]] = sequence[[largest, 0]]
        return sequence
