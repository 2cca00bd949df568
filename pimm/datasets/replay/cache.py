"""The cache of one pass, which drives replay in the trainer and outside it.

It is topped up before each draw and at no other time, and a draw depends on the seed and its number alone. So the order
never depends on how fast the source is. Its state is the positions of what it holds, and a resume fetches those again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pimm.datasets.replay.augment import check_count
from pimm.datasets.replay.concatenate import join
from pimm.datasets.replay.storage import bytes_of, private_copy
from pimm.utils.seeding import derive_seed

DEFAULT_MAX_BYTES = 2**32
#: A batch's number in its pass, and the source's own state just before it, if it has one.
Mark = tuple[int, Any]


def check_sizes(cache_size: int, concat_size: int, max_bytes: float) -> None:
    check_count("cache_size", cache_size)
    check_count("concat_size", concat_size)
    if concat_size > cache_size:
        raise ValueError(f"concat_size={concat_size} is more than the cache holds. Raise cache_size={cache_size}.")
    if not max_bytes > 0:
        raise ValueError(f"max_bytes={max_bytes} must be above 0.")


class Fetched(NamedTuple):
    """One batch of the source, as its copies. `after` is the source's state once it was read."""

    copies: list[Any]
    after: Any = None
    info: Any = None


class _Held:
    __slots__ = ("before", "fetched", "left", "nbytes")

    def __init__(self, fetched: Fetched, before: Any, left: int) -> None:
        self.fetched, self.before, self.left, self.nbytes = fetched, before, left, bytes_of(fetched.copies)


class Drawn(NamedTuple):
    batch: Any
    source: Fetched
    is_fresh: bool


class ReplayCache:
    """Holds `size` entries of `source`, and takes no new batch while it holds `max_bytes`.

    With a `state`, the source must give the batches at its "marks" first.
    """

    def __init__(self, source: Iterator[Fetched], size: int, max_bytes: float, seed: int, state: Any = None) -> None:
        self.source, self.size, self.max_bytes, self.seed = source, size, max_bytes, seed
        self.nbytes = 0
        self.is_draining = False
        self.slots: list[tuple[int, int]] = []  # (batch, copy)
        self._waiting: deque[tuple[int, int]] = deque()  # The newest batch's copies that have found no room yet.
        self._held: dict[int, _Held] = {}
        self._next: Mark = (0, None)
        self._draws = 0
        if state is not None:
            self._refill(state)

    def fill(self, least: int) -> None:
        """Top up. The bound in bytes gives way where it would leave fewer than `least` entries."""
        while len(self.slots) < max(self.size, least):
            if self._waiting:
                self.slots.append(self._waiting.popleft())
            elif self.is_draining or (self.nbytes >= self.max_bytes and len(self.slots) >= least):
                return
            elif (fetched := next(self.source, None)) is None:
                self.is_draining = True
            else:
                number, before = self._next
                self._next = (number + 1, fetched.after)
                self._waiting.extend((number, copy) for copy in range(len(fetched.copies)))
                self._hold(number, fetched, before, len(fetched.copies))

    def _hold(self, number: int, fetched: Fetched, before: Any, left: int) -> None:
        if left:
            self._held[number] = _Held(fetched, before, left)
            self.nbytes += self._held[number].nbytes

    def draw(self, count: int) -> list[Drawn]:
        """Take `count` entries at random, or all that the pass has left."""
        self.fill(count)
        drawn, slots = [], self.slots
        for _ in range(min(count, len(slots))):
            index = derive_seed(self.seed, self._draws) % len(slots)
            self._draws += 1
            slots[index], slots[-1] = slots[-1], slots[index]
            number, copy = slots.pop()
            held = self._held[number]
            drawn.append(Drawn(held.fetched.copies[copy], held.fetched, held.left == len(held.fetched.copies)))
            held.left -= 1
            if not held.left:
                self.nbytes -= self._held.pop(number).nbytes
        return drawn

    def state_dict(self) -> dict[str, Any]:
        return {
            "slots": list(self.slots),
            "waiting": list(self._waiting),
            "marks": [*((number, held.before) for number, held in self._held.items()), self._next],
            "draws": self._draws,
            "is_draining": self.is_draining,
        }

    @staticmethod
    def state_at_start(source_state: Any) -> dict[str, Any]:
        return {"slots": [], "waiting": [], "marks": [(0, source_state)], "draws": 0, "is_draining": False}

    def _refill(self, state: dict[str, Any]) -> None:
        """Go back to `state`. `fetch` must give the batches of `state["marks"]`, and then go on from the last."""
        self.slots, self._waiting = list(map(tuple, state["slots"])), deque(map(tuple, state["waiting"]))
        self._draws, self.is_draining = state["draws"], state["is_draining"]
        *held, self._next = state["marks"]
        for number, before in held:
            copies = [copy for own, copy in (*self.slots, *self._waiting) if own == number]
            if (fetched := next(self.source, None)) is None or max(copies) >= len(fetched.copies):
                raise RuntimeError(f"Cannot refill the cache: batch {number} is not what it was at the checkpoint.")
            self._hold(number, fetched, before, len(copies))


def serve(group: Sequence[Drawn], joins: bool) -> Any:
    """One batch from these entries, which may be changed in place without changing any other."""
    return join([entry.batch for entry in group]) if joins else private_copy(group[0].batch)


def numbers_of(marks: Sequence[Mark]) -> Iterator[int]:
    """The batches to fetch after a resume at `marks`: those that were cached, and then all that follow."""
    return itertools.chain((number for number, _ in marks[:-1]), itertools.count(marks[-1][0]))


def revisit(read: Callable[[Mark], Iterator[Any]], marks: Sequence[Mark], can_seek: bool) -> Iterator[tuple[int, Any]]:
    """(number, item) for `numbers_of(marks)`, from a source that `read` opens at a mark.

    One that cannot seek is opened once, at the first mark, and what lies between the marks is read and discarded.
    """
    states, items, at = dict(marks), None, -1
    for number in numbers_of(marks):
        if items is None or (can_seek and at != number):
            items, at = read((number, states[number])), number
        found = list(itertools.islice(items, number - at, number - at + 1))
        if not found:
            return
        at = number + 1
        yield number, found.pop()
