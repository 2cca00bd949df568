"""Averages rows over the ranks with one dense all-reduce, whose size does not grow with their number."""

from itertools import chain
from typing import Any

import numpy as np
import torch

from pimm.utils import comm
from pimm.utils.events import to_numbers

#: A row's index and a tag.
Place = tuple[int, str]


class RowReducer:
    """All ranks call `reduce` together, with equally many rows. Their tags may differ."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}

    def reduce(self, rows: list[dict[str, Any]], alone: bool = False) -> list[dict[str, Any]]:
        """From each tag's (value, weight), its mean over the ranks that logged it, as a Python number."""
        places = [(index, tag) for index, row in enumerate(rows) for tag in row]
        pairs = chain.from_iterable(row.values() for row in rows)
        numbers = to_numbers(list(chain.from_iterable(pairs)))
        values = numbers[::2]
        weights = numbers[1::2]
        if alone or comm.get_world_size() == 1:
            means = [(place, value) for place, value, weight in zip(places, values, weights, strict=True) if weight]
        else:
            means = self._means_over_ranks(len(rows), places, np.array(values, float), np.array(weights, float))
        reduced: list[dict[str, Any]] = [{} for _ in rows]
        for (index, tag), mean in means:
            reduced[index][tag] = mean
        return reduced

    def _means_over_ranks(
        self, rows: int, places: list[Place], values: np.ndarray, weights: np.ndarray
    ) -> list[tuple[Place, float]]:
        self._agree_on_columns(list(dict.fromkeys(tag for _, tag in places)))
        values[weights == 0] = 0  # A value that counts for nothing may well be NaN.
        indices = [index for index, _ in places]
        columns = [self._columns[tag] for _, tag in places]
        table = np.zeros((4, rows, len(self._columns)))
        table[:, indices, columns] = values * weights, weights, values, weights > 0

        weighted_sums, weight_sums, plain_sums, rank_counts = _summed(table)
        present = weight_sums.nonzero()
        means = weighted_sums[present] / weight_sums[present]
        plain_means = plain_sums[present] / rank_counts[present]
        # Where the weights change nothing but the rounding, as when all ranks agree, keep the exact value.
        means = np.where(np.isclose(means, plain_means, rtol=1e-14, atol=0), plain_means, means)
        tags = list(self._columns)
        return [((index, tags[column]), mean) for index, column, mean in zip(*present, means.tolist(), strict=True)]

    def _agree_on_columns(self, tags: list[str]) -> None:
        """Rank by rank, but only while some rank knows a tag that the others do not: usually once in a run."""
        while new := comm.first_of([tag for tag in tags if tag not in self._columns] or None):
            for tag in new:
                self._columns[tag] = len(self._columns)


def _summed(table: np.ndarray) -> np.ndarray:
    """The sum over the ranks, whatever the order in which they add.

    That order depends on an entry's place in the table, and so on how many rows had waited. Each number therefore
    travels as two halves of its mantissa, whose sums need no rounding.
    """
    high = (table.view(np.int64) & -(2**27)).view(np.float64)
    low = np.subtract(table, high, out=np.zeros_like(table), where=np.isfinite(table))
    return comm.all_reduce(torch.from_numpy(np.stack([high, low]))).sum(0).numpy()
