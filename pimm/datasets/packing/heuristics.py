"""Bin packing on a histogram of lengths, at a cost that follows the distinct lengths and not the samples.

A histogram is `sizes`, positive and falling, with their `counts`. A kind is an index into it.
"""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

_FILL_BUDGET = 400_000  # Bitset steps, after which best fit takes over. A count, so the plan never depends on a clock.


@dataclass
class Plan:
    """A run (kind, first, packs, copies) puts `copies` samples of one kind in each of `packs` packs from `first`."""

    packs: int = 0
    runs: list[tuple[int, int, int, int]] = field(default_factory=list)

    def repeat(self, pattern: dict[int, int], times: int, counts: list[int]) -> None:
        """Add `times` packs that hold `pattern` (kind to copies), and take their samples out of `counts`."""
        for kind, copies in pattern.items():
            self.runs.append((kind, self.packs, times, copies))
            counts[kind] -= times * copies
        self.packs += times

    def pack_numbers(self) -> np.ndarray:
        """The pack of each sample, from the longest sample to the shortest."""
        runs = np.array(self.runs, dtype=np.int64).reshape(-1, 4)
        _, first, packs, copies = runs[np.argsort(runs[:, 0], kind="stable")].T
        # Only the rises from one sample to the next are written, so that one array of that size is all it takes.
        sizes = packs * copies
        starts = np.cumsum(sizes) - sizes
        last = first + packs - 1
        rises = np.zeros(sizes.sum(), dtype=np.int32 if self.packs < 2**31 else np.int64)
        for start, size, stride in np.stack([starts, sizes, copies], axis=1)[packs > 1].tolist():
            rises[start : start + size : stride] = 1
        rises[starts] = first - np.concatenate([[0], last[:-1]])
        return np.cumsum(rises, out=rises, dtype=rises.dtype)


def best_fit(sizes: Sequence[int], counts: Sequence[int], capacity: int, plan: Plan | None = None) -> Plan:
    """Best-fit decreasing, on ranges of packs with equal room. The packs are added to `plan`, if given."""
    plan = plan or Plan()
    tight: list[tuple[int, int, int]] = []  # A heap of (-room, first, packs) that the current size does not fit.
    roomy: list[tuple[int, int, int]] = []  # The rest. Sizes only fall, so a stack keeps the least room on top.
    for kind, (size, left) in enumerate(zip(sizes, counts, strict=True)):
        while tight and -tight[0][0] >= size:
            lack, first, packs = heapq.heappop(tight)
            roomy.append((-lack, first, packs))
        while left:
            if roomy:
                room, first, packs = roomy.pop()
            else:
                room = capacity
                first = plan.packs
                packs = -(-left // (capacity // size))
                plan.packs += packs
            copies = min(room // size, left)
            used = min(packs, left // copies)
            plan.runs.append((kind, first, used, copies))
            left -= used * copies
            if used < packs:
                roomy.append((room, first + used, packs - used))
            room -= copies * size
            if room >= size:
                roomy.append((room, first, used))
            elif room:
                heapq.heappush(tight, (-room, first, used))
    return plan


def exact_fill(sizes: Sequence[int], counts: Sequence[int], capacity: int) -> Plan:
    """Take the longest sample, fill its pack as fully as a subset sum can, and repeat that pack while samples last."""
    plan = Plan()
    stock = _Stock(sizes, counts, capacity)
    while stock.sizes and stock.work < _FILL_BUDGET:
        pattern = Counter(stock.kinds[size] for size in stock.fullest_pack())
        plan.repeat(pattern, min(stock.counts[kind] // copies for kind, copies in pattern.items()), stock.counts)
        for kind in pattern:
            if not stock.counts[kind]:
                stock.remove(sizes[kind])
    return best_fit(sizes, stock.counts, capacity, plan)


class _Stock:
    """The samples not yet packed. Sets of sizes and of sums are the bits of an integer."""

    def __init__(self, sizes: Sequence[int], counts: Sequence[int], capacity: int) -> None:
        self.capacity = capacity
        self.counts = list(counts)
        self.kinds = {size: kind for kind, size in enumerate(sizes)}
        self.sizes = sorted(size for size, count in zip(sizes, counts, strict=True) if count)
        self.present = sum(1 << size for size in self.sizes)
        self.mirrored = sum(1 << capacity - size for size in self.sizes)
        self.work = 0

    def remove(self, size: int) -> None:
        del self.sizes[bisect_left(self.sizes, size)]
        self.present ^= 1 << size
        self.mirrored ^= 1 << self.capacity - size

    def fullest_pack(self) -> list[int]:
        """The sizes of a pack around the longest sample. An exact fit of two or three is tried first."""
        longest = self.sizes[-1]
        room = self.capacity - longest
        guesses = [[longest, room]] if self.present >> room & 1 else []
        if pairs := self.present & self.mirrored >> longest:
            larger = pairs.bit_length() - 1
            guesses.append([longest, larger, room - larger])
        for guess in guesses:
            if all(guess.count(size) <= self.counts[self.kinds[size]] for size in guess):
                return guess
        return [longest, *self._subset(room, longest)]

    def _subset(self, room: int, taken: int) -> list[int]:
        """The sizes with the greatest sum within `room`, long ones preferred, given that one `taken` is gone."""
        mask = (2 << room) - 1
        sums = 1
        trail = []  # Each size that was tried, with the sums that were reachable before it.
        for place in reversed(range(bisect_left(self.sizes, room + 1))):
            size = self.sizes[place]
            for _ in range(min(self.counts[self.kinds[size]] - (size == taken), room // size)):
                trail.append((size, sums))
                sums |= sums << size & mask
            if sums >> room:
                break
        self.work += len(trail) * (1 + room // 4096)
        target = sums.bit_length() - 1
        chosen = []
        for size, before in reversed(trail):
            if not before >> target & 1:
                chosen.append(size)
                target -= size
        return chosen


def lower_bound(sizes: Sequence[int], counts: Sequence[int], capacity: int) -> float:
    """No plan has fewer packs: the bound L2 of Martello and Toth (1990), before rounding up."""
    shares = np.array(sizes[::-1], dtype=float) / capacity
    numbers = np.array(counts[::-1], dtype=float)
    volume = np.concatenate([[0], np.cumsum(shares * numbers)])
    samples = np.concatenate([[0], np.cumsum(numbers)])
    # For each cut: a sample above 1 - cut fills a pack, one below the cut counts nothing, and the rest their volume.
    cuts = np.concatenate([[0], shares[shares <= 0.5], [0.5]])
    low = np.searchsorted(shares, cuts)
    high = np.searchsorted(shares, 1 - cuts, side="right")
    by_cut = samples[-1] - samples[high] + volume[high] - volume[low]
    return float(max(by_cut.max(), numbers[shares > 0.5].sum()))
