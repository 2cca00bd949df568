import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pimm.datasets.packing import greedy_knapsack, pack_lengths
from pimm.datasets.packing.heuristics import best_fit, exact_fill, lower_bound
from pimm.datasets.packing.patterns import solve_patterns


def plain_best_fit(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        if fitting := [room for room in rooms if room >= length]:
            rooms.remove(room := min(fitting))
            rooms.append(room - length)
        else:
            rooms.append(capacity - length)
    return len(rooms)


def assert_valid(numbers, lengths, capacity):
    sums = {}
    for number, length in zip(numbers.tolist(), lengths, strict=True):
        sums[number] = sums.get(number, 0) + int(length)
    assert sorted(sums) == list(range(len(sums)))
    assert max(sums.values(), default=0) <= capacity
    return len(sums)


@st.composite
def problems(draw, capacities, shortest=0):
    capacity = draw(capacities)
    middling = st.integers(max(capacity // 5, 1), max(3 * capacity // 5, 1))
    sizes = draw(st.lists(st.integers(shortest, capacity) | middling, min_size=shortest, max_size=25))
    return [size for size in sizes for _ in range(draw(st.integers(1, 6)))], capacity


@settings(max_examples=150)
@given(problems(st.integers(1, 40) | st.integers(1, 70_000) | st.integers(1, 2**62)))
def test_never_overflows_and_never_loses_to_best_fit(problem):
    lengths, capacity = problem
    numbers = pack_lengths(lengths, capacity)
    assert assert_valid(numbers, lengths, capacity) <= plain_best_fit(lengths, capacity)
    assert np.array_equal(numbers, pack_lengths(np.array(lengths, dtype=np.int64), capacity))


@given(problems(st.integers(1, 100), shortest=1))
def test_each_method_gives_a_valid_plan_above_the_bound(problem):
    lengths, capacity = problem
    sizes, counts = (values[::-1].tolist() for values in np.unique(lengths, return_counts=True))
    for method in (best_fit, exact_fill, solve_patterns):
        plan = method(sizes, counts, capacity)
        assert assert_valid(plan.pack_numbers(), sorted(lengths, reverse=True), capacity) == plan.packs
        assert plan.packs >= lower_bound(sizes, counts, capacity) - 1e-6
    assert best_fit(sizes, counts, capacity).packs == plain_best_fit(lengths, capacity)


@pytest.mark.parametrize("capacity", [4096, 10**9])
def test_fills_what_best_fit_leaves(capacity):
    lengths = np.random.default_rng(0).integers(capacity // 5, 3 * capacity // 5, 30_000)
    packs = assert_valid(pack_lengths(lengths, capacity), lengths, capacity)
    assert lengths.sum() / packs / capacity > 0.99


def test_the_size_of_a_chunk_changes_nothing(monkeypatch):
    lengths = np.random.default_rng(0).integers(30, size=500) * (np.arange(500) // 20 != 3)
    whole = pack_lengths(lengths, 64)
    monkeypatch.setattr("pimm.datasets.packing.packer.CHUNK", 7)
    assert np.array_equal(pack_lengths(lengths, 64), whole)


def test_patterns_find_what_both_greedy_methods_miss():
    lengths = np.random.default_rng(0).lognormal(4.0, 0.27, 40_000).clip(1, 128).astype(int)
    sizes, counts = (values[::-1].tolist() for values in np.unique(lengths, return_counts=True))
    greedy = min(method(sizes, counts, 128).packs for method in (best_fit, exact_fill))
    assert assert_valid(pack_lengths(lengths, 128), lengths, 128) < 0.997 * greedy


@pytest.mark.parametrize(
    ("lengths", "capacity", "message"),
    [
        ([3, 9], 8, "Sample 1 has length 9"),
        ([-1], 8, "Sample 0 has length -1"),
        ([1.5], 8, "integers"),
        ([[1]], 8, "flat"),
        ([1], 0, "capacity=0"),
        ([1], 2.5, "capacity=2.5"),
    ],
)
def test_bad_input_is_named(lengths, capacity, message):
    with pytest.raises(ValueError, match=message):
        pack_lengths(lengths, capacity)


def test_greedy_knapsack_groups_samples_and_leaves_its_input_alone():
    lengths, samples = [3, 7, 5, 5], ["a", "b", "c", "d"]
    assert greedy_knapsack(lengths, samples, 10) == [["a", "b"], ["c", "d"]]
    assert (lengths, samples) == ([3, 7, 5, 5], ["a", "b", "c", "d"])
    assert greedy_knapsack([], [], 10) == []


def test_tolerance_is_the_waste_that_is_not_worth_a_dearer_method():
    lengths = [5, 4, 4, 3, 2, 2] + [10] * 5000  # Best fit takes one pack too many.
    assert pack_lengths(lengths, 10).max() + 1 == 5002
    assert pack_lengths(lengths, 10, tolerance=1e-3).max() + 1 == 5003
