"""Averages rows over the ranks with one dense all-reduce, whose size does not grow with their number."""

from typing import Any

import numpy as np
import torch

from pimm.utils import comm
from pimm.utils.events import to_numbers


class RowReducer:
    """All ranks call `reduce` together, with equally many rows. Their tags may differ."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}

    def reduce(self, rows: list[dict[str, Any]], alone: bool = False) -> list[dict[str, Any]]:
        """From each tag's (value, weight), its mean over the ranks that logged it, as a Python number."""
        places = [(index, tag) for index, row in enumerate(rows) for tag in row]
        numbers = to_numbers([number for row in rows for pair in row.values() for number in pair])
        values = numbers[::2]
        weights = numbers[1::2]
        reduced: list[dict[str, Any]] = [{} for _ in rows]
        if alone or comm.get_world_size() == 1:
            for (index, tag), value, weight in zip(places, values, weights, strict=True):
                if weight:
                    reduced[index][tag] = value
            return reduced
        self._agree_on_columns(list(dict.fromkeys(tag for _, tag in places)))
        table = np.zeros((4, len(rows), len(self._columns)))
        if places:
            at = ([index for index, _ in places], [self._columns[tag] for _, tag in places])
            value = np.array(values, dtype=float)
            weight = np.array(weights, dtype=float)
            value[weight == 0] = 0  # A value that counts for nothing may well be NaN.
            for layer, entries in zip(table, (value * weight, weight, value, weight > 0), strict=True):
                layer[at] = entries
        weighted_sums, weight_sums, plain_sums, rank_counts = _summed(table)
        tags = list(self._columns)
        present = weight_sums.nonzero()
        means = weighted_sums[present] / weight_sums[present]
        plain_means = plain_sums[present] / rank_counts[present]
        # Where the weights change nothing but the rounding, as when all ranks agree, keep the exact value.
        means = np.where(np.isclose(means, plain_means, rtol=1e-14, atol=0), plain_means, means)
        for index, column, mean in zip(*present, means.tolist(), strict=True):
            reduced[index][tags[column]] = mean
        return reduced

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
