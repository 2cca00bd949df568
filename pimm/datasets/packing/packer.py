"""Assigns lengths to packs: best-fit decreasing first, then dearer methods only where it leaves room."""

import math
import numbers
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from pimm.datasets.packing.heuristics import Plan, best_fit, exact_fill, lower_bound
from pimm.datasets.packing.patterns import solve_patterns

T = TypeVar("T")

_CHUNK = 2**16
# Each method, the finest grid of lengths that it can afford, and the share and number of packs that must be at stake.
_REFINEMENTS = ((exact_fill, 2**14, 1e-3, 1), (solve_patterns, 2**9, 5e-3, 100))


def pack_lengths(lengths: Any, capacity: int) -> np.ndarray:
    """Each sample's pack number, int64, counted from 0 without gaps.

    The result is deterministic, no pack sums to more than `capacity`, and there are never more packs than best-fit
    decreasing would use. A length above `capacity` is a ValueError.
    """
    lengths = _checked(lengths, capacity)
    packs = np.zeros(len(lengths), dtype=np.int64)
    if not lengths.any():
        return packs
    sizes, counts = _histogram(lengths)
    numbers = _plan(sizes, counts, int(capacity)).pack_numbers()
    # Each length's samples take its stretch of `numbers` in turn. Chunks stay in the cache, where one sort would not.
    rising, taken = -np.array(sizes), np.cumsum(counts) - counts
    for start in range(0, len(lengths), _CHUNK):
        chunk = lengths[start : start + _CHUNK]
        order = longest_first(chunk)[: np.count_nonzero(chunk)]  # Empty samples stay in pack 0.
        falling = chunk[order]
        firsts = np.flatnonzero(np.diff(falling, prepend=0))
        kinds, ties = np.searchsorted(rising, -falling[firsts]), np.diff(firsts, append=len(order))
        packs[start + order] = numbers[np.repeat(taken[kinds] - firsts, ties) + np.arange(len(order))]
        taken[kinds] += ties
    return packs


def greedy_knapsack(lengths: Sequence[int], samples: Sequence[T], capacity: int) -> list[list[T]]:
    """Group `samples` into packs whose `lengths` sum to at most `capacity`, by `pack_lengths`."""
    if len(lengths) != len(samples):
        raise ValueError(f"There are {len(lengths)} lengths for {len(samples)} samples. Give one for each.")
    numbers = pack_lengths(lengths, capacity).tolist()
    packs: list[list[T]] = [[] for _ in range(max(numbers, default=-1) + 1)]
    for number, sample in zip(numbers, samples, strict=True):
        packs[number].append(sample)
    return packs


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """The indices by falling length, equal lengths in their given order."""
    longest = int(lengths.max())
    # NumPy sorts 16-bit keys by radix, in linear time.
    keys = np.uint16(longest) - lengths.astype(np.uint16) if longest < 2**16 else -lengths
    return np.argsort(keys, kind="stable")


def _checked(lengths: Any, capacity: int) -> np.ndarray:
    if not isinstance(capacity, numbers.Integral) or isinstance(capacity, bool) or capacity < 1:
        raise ValueError(f"capacity={capacity!r} must be an integer of at least 1.")
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be a flat sequence of integers, not {array.dtype} of shape {array.shape}.")
    if array.size and (array.min() < 0 or int(array.max()) > capacity):
        index = int(array.argmin() if array.min() < 0 else array.argmax())
        raise ValueError(f"Sample {index} has length {array[index]}, which is not within 0 and capacity={capacity}.")
    return array.astype(np.int64, copy=False)


def _histogram(lengths: np.ndarray) -> tuple[list[int], list[int]]:
    if lengths.max() <= 8 * len(lengths):
        every = np.bincount(lengths)
        sizes = np.flatnonzero(every)
        counts = every[sizes]
    else:
        sizes, counts = np.unique(lengths, return_counts=True)
    return sizes[sizes > 0][::-1].tolist(), counts[sizes > 0][::-1].tolist()


def _plan(sizes: list[int], counts: list[int], capacity: int) -> Plan:
    best = best_fit(sizes, counts, capacity)
    if best.packs == 1:
        return best
    fewest = math.ceil(lower_bound(sizes, counts, capacity) - 1e-6)
    for method, cells, share, number in _REFINEMENTS:
        if best.packs - fewest >= max(number, share * best.packs):
            best = min(best, method(*_on_grid(sizes, counts, capacity, cells)), key=lambda plan: plan.packs)
    return best


def _on_grid(sizes: list[int], counts: list[int], capacity: int, cells: int) -> tuple[list[int], list[int], int]:
    """The problem with sizes rounded up to `cells` steps. Samples keep their order, so its plans hold here too."""
    if capacity <= cells:
        return sizes, counts, capacity
    merged: Counter[int] = Counter()
    for size, count in zip(sizes, counts, strict=True):
        merged[-(-size * cells // capacity)] += count
    return list(merged), list(merged.values()), cells
