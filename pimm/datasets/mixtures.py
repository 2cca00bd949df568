"""Orders over the parts of a `ConcatDataset`. Like every order they are pure functions of the position."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from pimm.datasets.loading.order import ShuffledOrder
from pimm.utils.seeding import derive_seed


class TakingTurns:
    """Each step of `step_size` samples comes from one dataset, and dataset i gives `turns[i]` steps in a row.

    Dataset i has the indices `parts[i]`. A pass ends when the first has been read `loop` times. The others go on from
    pass to pass, and are shuffled again whenever they run out.
    """

    def __init__(self, parts: Sequence[range], turns: Sequence[int], loop: int, step_size: int, seed: int) -> None:
        self.parts = parts
        self.turns = turns
        self.loop = loop
        self.step_size = step_size
        self._orders = [ShuffledOrder(len(part), derive_seed(seed, "part", i)) for i, part in enumerate(parts)]
        self._starts = [0, *accumulate(turns)]
        self._cycles, rest = divmod(max(len(parts[0]) * loop // step_size, 1), turns[0])
        self._steps = self._cycles * sum(turns) + rest

    def __len__(self) -> int:
        return self._steps * self.step_size

    def slots(self, pass_index: int, start: int, stop: int) -> list[int]:
        return [self._slot(pass_index, position) for position in range(start, min(stop, len(self)))]

    def _slot(self, pass_index: int, position: int) -> int:
        step, place = divmod(position, self.step_size)
        cycle, turn = divmod(step, self._starts[-1])
        number = bisect_right(self._starts, turn) - 1
        part = self.parts[number]
        earlier_steps = cycle * self.turns[number] + turn - self._starts[number]
        drawn = pass_index * self._samples_per_pass(number) + earlier_steps * self.step_size + place
        shuffle, row = divmod(drawn, len(part))
        return part[self._orders[number].slots(shuffle, row, row + 1)[0]]

    def _samples_per_pass(self, number: int) -> int:
        if number == 0:
            return len(self.parts[0]) * self.loop
        return self._cycles * self.turns[number] * self.step_size


class PartlySampled:
    """Shuffles `limit` of the indices in `part`, drawn anew for each pass, with all the rest of range(`size`)."""

    def __init__(self, size: int, part: range, limit: int, seed: int) -> None:
        self.part = part
        self.limit = min(limit, len(part))
        self._whole = ShuffledOrder(size - len(part) + self.limit, seed)
        self._drawn = ShuffledOrder(len(part), derive_seed(seed, "part"))

    def __len__(self) -> int:
        return len(self._whole)

    def slots(self, pass_index: int, start: int, stop: int) -> list[int]:
        return [self._index(pass_index, place) for place in self._whole.slots(pass_index, start, stop)]

    def _index(self, pass_index: int, place: int) -> int:
        row = place - self.part.start
        if row < 0:
            return place
        if row < self.limit:
            return self.part[self._drawn.slots(pass_index, row, row + 1)[0]]
        return self.part.stop + row - self.limit
