"""Numbers the parts of the samples that are split over packs, so that the planner can treat each as a sample.

An item is what takes a place in a pack. Item i, below the number of samples, is sample i or its first part. The other
parts follow, sample by sample.
"""

import numpy as np

from pimm.datasets.loading.order import permutation


class PartIndex(int):
    """A sample's index that also says which of its parts is meant. Stored or sent elsewhere, it is a plain index."""

    part: int

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class Items:
    """The items of `samples` samples. `owners` has the sample of each further part, in rising order."""

    def __init__(self, samples: int, owners: np.ndarray) -> None:
        self.samples = samples
        self.owners = owners

    def with_further_parts(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """The items of the samples `indices`, which keep their order. Their further parts are scattered among them."""
        if not len(self.owners):
            return indices
        firsts = np.searchsorted(self.owners, indices)
        counts = np.searchsorted(self.owners, indices, side="right") - firsts
        total = int(counts.sum())
        further = self.samples + np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(total)
        places = np.arange(total) * len(indices) // max(total, 1)
        return np.insert(indices.astype(np.int64), places, further[permutation(total, seed)])

    def index_of(self, item: int) -> int:
        """What the loader gets for this item."""
        if item < self.samples:
            return item
        owner = self.owners[item - self.samples]
        index = PartIndex(owner)
        index.part = 1 + item - self.samples - int(np.searchsorted(self.owners, owner))
        return index

    def item_of(self, index: int) -> int:
        if not isinstance(index, PartIndex):
            return index
        return self.samples + int(np.searchsorted(self.owners, index)) + index.part - 1

    def count_parts(self, index: int) -> int:
        """The number of parts that were planned for a sample."""
        first, stop = np.searchsorted(self.owners, [index, index + 1])
        return 1 + int(stop - first)
