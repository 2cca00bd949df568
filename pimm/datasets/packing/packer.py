"""Assigns lengths to packs: best-fit decreasing first, then dearer methods only where it leaves room."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pimm.datasets.packing.heuristics import Plan, best_fit, exact_fill, lower_bound
from pimm.datasets.packing.patterns import solve_patterns

T = TypeVar("T")

CHUNK = 2**16
#: The share of the packs that best fit may waste before the first of the dearer methods is tried.
TOLERANCE = 1e-4


class _Refinement(NamedTuple):
    """A dearer method, the finest grid of lengths that it can afford, and the packs that must be at stake for it."""

    method: Callable[[Sequence[int], Sequence[int], int], Plan]
    cells: int
    least_share: float
    least_packs: int


_REFINEMENTS = (_Refinement(exact_fill, 2**14, 0, 1), _Refinement(solve_patterns, 2**9, 5e-3, 100))


def pack_lengths(lengths: ArrayLike, capacity: int, tolerance: float = TOLERANCE) -> np.ndarray:
    """Each sample's pack number, int64, counted from 0 without gaps.

    The result is deterministic, no pack sums to more than `capacity`, and there are never more packs than best-fit
    decreasing would use. A length above `capacity` is a ValueError.
    """
    sizes = _checked(lengths, capacity)
    histogram = Histogram(sizes)
    numbers = histogram.pack_numbers(int(capacity), tolerance)
    packs = np.empty(len(sizes), dtype=np.int64)
    for chunk, places in zip(chunks(packs), histogram.places(chunks(sizes)), strict=True):
        chunk[:] = numbers[places]
    return packs


def greedy_knapsack(
    lengths: Sequence[int], samples: Sequence[T], capacity: int, tolerance: float = TOLERANCE
) -> list[list[T]]:
    """Group `samples` into packs whose `lengths` sum to at most `capacity`, by `pack_lengths`."""
    if len(lengths) != len(samples):
        raise ValueError(f"There are {len(lengths)} lengths for {len(samples)} samples. Give one for each.")
    numbers = pack_lengths(lengths, capacity, tolerance).tolist()
    packs: list[list[T]] = [[] for _ in range(max(numbers, default=-1) + 1)]
    for number, sample in zip(numbers, samples, strict=True):
        packs[number].append(sample)
    return packs


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views that fit the CPU's cache. On whole arrays of many millions, the cost grows faster than their length."""
    return (array[start : start + CHUNK] for start in range(0, len(array), CHUNK))


class Histogram:
    """The distinct `sizes` of some lengths, falling, and their `counts`."""

    def __init__(self, lengths: np.ndarray) -> None:
        longest = int(lengths.max(initial=0))
        if longest < CHUNK:
            by_length = np.zeros(longest + 1, np.int64)
            for chunk in chunks(lengths):
                by_length += np.bincount(chunk, minlength=longest + 1)
            sizes = np.flatnonzero(by_length)
            counts = by_length[sizes]
        else:
            sizes, counts = np.unique(lengths, return_counts=True)
        self.sizes = sizes[::-1].astype(np.int64)
        self.counts = counts[::-1]

    def pack_numbers(self, capacity: int, tolerance: float = TOLERANCE) -> np.ndarray:
        """The pack of each sample, from the longest to the shortest. Empty samples go to pack 0."""
        sizes = self.sizes[self.sizes > 0].tolist()
        counts = self.counts[: len(sizes)].tolist()
        numbers = _plan(sizes, counts, capacity, tolerance).pack_numbers() if sizes else np.zeros(0, dtype=np.int32)
        empty = int(self.counts[len(sizes) :].sum())
        return np.pad(numbers, (0, empty)) if empty else numbers

    def places(self, parts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """For these lengths in any order, part by part: where a stable sort, longest first, would put each."""
        negated_sizes = -self.sizes
        next_places = np.cumsum(self.counts) - self.counts  # For each size.
        for part in parts:
            order = _longest_first(part)
            falling = part[order]
            firsts = np.flatnonzero(np.concatenate([[True], falling[1:] != falling[:-1]]))
            kinds = np.searchsorted(negated_sizes, -falling[firsts].astype(np.int64))
            ties = np.diff(firsts, append=len(part))
            places = np.empty_like(order)
            places[order] = np.repeat(next_places[kinds] - firsts, ties) + np.arange(len(part))
            next_places[kinds] += ties
            yield places


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """A stable argsort by falling length. NumPy sorts 16-bit keys by radix, in linear time."""
    longest = int(lengths.max())
    keys = np.uint16(longest) - lengths.astype(np.uint16) if longest < 2**16 else -lengths
    return np.argsort(keys, kind="stable")


def _checked(lengths: ArrayLike, capacity: int) -> np.ndarray:
    if not isinstance(capacity, numbers.Integral) or isinstance(capacity, bool) or capacity < 1:
        raise ValueError(f"capacity={capacity!r} must be an integer of at least 1.")
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be a flat sequence of integers, not {array.dtype} of shape {array.shape}.")
    if array.size and (array.min() < 0 or int(array.max()) > capacity):
        index = int(array.argmin() if array.min() < 0 else array.argmax())
        raise ValueError(f"Sample {index} has length {array[index]}, which is not within 0 and capacity={capacity}.")
    return array.astype(np.int64, copy=False)


def _plan(sizes: list[int], counts: list[int], capacity: int, tolerance: float) -> Plan:
    best = best_fit(sizes, counts, capacity)
    if best.packs == 1:
        return best
    fewest = math.ceil(lower_bound(sizes, counts, capacity) - 1e-6)
    for method, cells, least_share, least_packs in _REFINEMENTS:
        if best.packs - fewest >= max(least_packs, max(least_share, tolerance) * best.packs):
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
