from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pimm.datasets.mixtures import PartlySampled, TakingTurns

PARTS = [range(0, 21), range(42, 47), range(47, 77)]


def test_datasets_take_turns_by_whole_steps():
    order = TakingTurns(PARTS, turns=[2, 1, 3], loop=1, step_size=4, seed=0)
    passes = [order.slots(number, 0, len(order)) for number in range(5)]
    owners = [next(n for n, part in enumerate(PARTS) if index in part) for index in passes[1]]
    assert owners == [owner for owner in [0, 0, 1, 2, 2, 2] * 2 + [0] for _ in range(4)]
    assert all(len(set(slots) & set(PARTS[0])) == 20 for slots in passes) and passes[0] != passes[1]
    visits = Counter(index for slots in passes for index in slots)
    assert {visits[index] for index in PARTS[1]} == {8} and {visits[index] for index in PARTS[2]} == {4}


def test_a_part_is_drawn_anew_for_each_pass():
    order = PartlySampled(30, range(5, 25), 4, seed=0)
    first, second = (set(order.slots(number, 0, len(order))) for number in (0, 1))
    assert (
        len(first) == len(second) == 14 and first != second and first - set(range(5, 25)) == {*range(5), *range(25, 30)}
    )


@given(st.integers(0, 3), st.integers(0, 50), st.integers(0, 9))
def test_any_stretch_is_found_without_those_before_it(number, start, length):
    for make in (lambda: TakingTurns(PARTS, [2, 1, 3], 2, 4, 0), lambda: PartlySampled(77, PARTS[2], 9, 0)):
        assert make().slots(number, start, start + length) == make().slots(number, 0, 999)[start : start + length]
