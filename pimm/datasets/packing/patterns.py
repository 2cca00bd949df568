"""Bin packing as a linear programme over pack patterns, by column generation (Gilmore and Gomory, 1961).

It finds the plans that greedy methods miss when packs hold two or three samples each.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pimm.datasets.packing.heuristics import Plan, best_fit

_MAX_ROUNDS = 30
_CLOSE_ENOUGH = 1e-3

_Pattern = tuple[int, ...]  # The kind of each sample in a pack, sorted.


def solve_patterns(sizes: Sequence[int], counts: Sequence[int], capacity: int) -> Plan:
    """Use each pattern of the relaxed optimum a whole number of times, and pack what remains by best fit."""
    plan = Plan()
    left = list(counts)
    for kinds, share in _relaxed_optimum(np.array(sizes), np.array(counts), capacity):
        times = int(share + 1e-6)
        while times:
            # The programme may cover a size more often than it occurs. Such a place goes to the next shorter one.
            pattern = _available(kinds, left)
            if not pattern:
                break
            repeats = min(times, *(left[kind] // copies for kind, copies in pattern.items()))
            plan.repeat(pattern, repeats, left)
            times -= repeats
    return best_fit(sizes, left, capacity, plan)


def _available(kinds: _Pattern, left: list[int]) -> Counter[int]:
    pattern: Counter[int] = Counter()
    for wanted in kinds:
        kind = next((kind for kind in range(wanted, len(left)) if left[kind] > pattern[kind]), None)
        if kind is not None:
            pattern[kind] += 1
    return pattern


def _relaxed_optimum(sizes: np.ndarray, counts: np.ndarray, capacity: int) -> list[tuple[_Pattern, float]]:
    from scipy.optimize import linprog
    from scipy.sparse import csc_array

    patterns = dict.fromkeys((kind,) * (capacity // size) for kind, size in enumerate(sizes.tolist()))
    prices = sizes / capacity
    bound = 0.0
    solution = []
    cost = np.inf
    for _ in range(_MAX_ROUNDS):
        found, best_value = _best_patterns(sizes, prices, capacity)
        bound = max(bound, prices @ counts / best_value)  # Farley's bound.
        if cost <= bound * (1 + _CLOSE_ENOUGH):
            break
        patterns |= dict.fromkeys(found)
        rows = [kind for pattern in patterns for kind in pattern]
        columns = [column for column, pattern in enumerate(patterns) for _ in pattern]
        cover = csc_array((-np.ones(len(rows)), (rows, columns)), shape=(len(sizes), len(patterns)))
        result = linprog(np.ones(len(patterns)), A_ub=cover, b_ub=-counts, method="highs-ds")
        if not result.success:
            break
        cost = result.fun
        prices = -result.ineqlin.marginals
        solution = list(zip(patterns, result.x.tolist(), strict=True))
    return solution


def _best_patterns(sizes: np.ndarray, prices: np.ndarray, capacity: int) -> tuple[list[_Pattern], float]:
    """For each kind, the dearest pattern that holds it if that is worth a pack; and the greatest worth of any."""
    worth = np.zeros(capacity + 1)  # An unbounded knapsack, for each room.
    choice = [-1] * (capacity + 1)
    for room in range(int(sizes[-1]), capacity + 1):
        start = int(np.searchsorted(-sizes, -room))
        options = prices[start:] + worth[room - sizes[start:]]
        choice[room] = start + int(options.argmax())
        worth[room] = options.max()
    found = []
    for kind in np.flatnonzero(prices + worth[capacity - sizes] > 1 - 1e-9).tolist():
        pattern = [kind]
        room = capacity - int(sizes[kind])
        while choice[room] >= 0:
            pattern.append(choice[room])
            room -= int(sizes[choice[room]])
        found.append(tuple(sorted(pattern)))
    return found, float(worth[capacity])
