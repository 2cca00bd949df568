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
        values, weights = numbers[::2], numbers[1::2]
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
            value, weight = np.array(values, dtype=float), np.array(weights, dtype=float)
            value[weight == 0] = 0  # A figure that counts for nothing may well be NaN.
            table[0][at], table[1][at], table[2][at], table[3][at] = value * weight, weight, value, weight > 0
        table = _summed(table)
        tags = list(self._columns)
        present = table[1].nonzero()
        means, plain_means = table[0][present] / table[1][present], table[2][present] / table[3][present]
        # Where the weights change nothing but the rounding, as when all ranks agree, keep the exact figure.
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
