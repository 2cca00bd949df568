"""The cache of one pass, which drives replay in the trainer and outside it.

It is topped up before each draw and at no other time, and a draw depends on the seed and its number alone. So the order
never depends on how fast the source is. Its state is the positions of what it holds, and a resume fetches those again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pimm.datasets.replay.augment import check_count
from pimm.datasets.replay.concatenate import join
from pimm.datasets.replay.storage import bytes_of, private_copy
from pimm.utils.seeding import derive_seed

T = TypeVar("T")

DEFAULT_MAX_BYTES = 2**32
#: Where a batch can be fetched again: its number in its pass, and the source's state just before it, if it has one.
Bookmark = tuple[int, Any]
#: A batch's number, and the number of one of its copies.
Entry = tuple[int, int]


def check_sizes(cache_size: int, concat_size: int, max_bytes: float) -> None:
    check_count("cache_size", cache_size)
    check_count("concat_size", concat_size)
    if concat_size > cache_size:
        raise ValueError(f"concat_size={concat_size} is more than the cache holds. Raise cache_size={cache_size}.")
    if not max_bytes > 0:
        raise ValueError(f"max_bytes={max_bytes} must be above 0.")


class Fetched(NamedTuple):
    """One batch of the source, as its copies."""

    copies: list[Any]
    #: The source's state once the batch was read.
    after: Any = None
    #: Whatever else the source tells of it.
    info: Any = None
    #: Only entries of one bucket are drawn together.
    bucket: Hashable = None


class Drawn(NamedTuple):
    """An entry that has left the cache. It `is_fresh` if it was the first of its batch to leave."""

    batch: Any
    source: Fetched
    is_fresh: bool


@dataclass(slots=True)
class _CachedBatch:
    fetched: Fetched
    state_before: Any
    copies_left: int
    nbytes: int


class ReplayCache:
    """Holds `size` entries of `source`, and takes no new batch while it holds `max_bytes`, as `weigh` counts them.

    With a `state`, the source must first give the batches at its "marks".
    """

    def __init__(
        self,
        source: Iterator[Fetched],
        size: int,
        max_bytes: float,
        seed: int,
        state: dict[str, Any] | None = None,
        weigh: Callable[[list[Any]], int] = bytes_of,
    ) -> None:
        self.source = source
        self.size = size
        self.max_bytes = max_bytes
        self.seed = seed
        self.weigh = weigh
        self.nbytes = 0
        self.is_draining = False
        self.slots: list[Entry] = []
        self._waiting: deque[Entry] = deque()  # The newest batch's copies that have found no room yet.
        self._batches: dict[int, _CachedBatch] = {}
        self._next: Bookmark = (0, None)
        self._draws = 0
        if state is not None:
            self._refill(state)

    def fill(self, least: int) -> None:
        """Top up. The bound in bytes gives way where it would leave fewer than `least` entries."""
        while len(self.slots) < max(self.size, least):
            is_full = self.nbytes >= self.max_bytes and len(self.slots) >= least
            if self._waiting:
                self.slots.append(self._waiting.popleft())
            elif self.is_draining or is_full:
                return
            else:
                self._fetch_next()

    def _fetch_next(self) -> None:
        fetched = next(self.source, None)
        if fetched is None:
            self.is_draining = True
            return
        number, state_before = self._next
        self._next = (number + 1, fetched.after)
        self._waiting.extend((number, copy) for copy in range(len(fetched.copies)))
        if fetched.copies:
            self._keep(number, fetched, state_before, len(fetched.copies))

    def _keep(self, number: int, fetched: Fetched, state_before: Any, copies_left: int) -> None:
        nbytes = self.weigh(fetched.copies)
        self._batches[number] = _CachedBatch(fetched, state_before, copies_left, nbytes)
        self.nbytes += nbytes

    def draw(self, count: int) -> list[Drawn]:
        """Take `count` entries at random, or fewer if the pass or the first one's bucket has no more."""
        self.fill(count)
        drawn: list[Drawn] = []
        while len(drawn) < count and (places := self._places_to_draw(drawn)):
            place = places[derive_seed(self.seed, self._draws) % len(places)]
            self._draws += 1
            drawn.append(self._take(place))
        return drawn

    def _places_to_draw(self, drawn: list[Drawn]) -> Sequence[int]:
        if not drawn or (bucket := drawn[0].source.bucket) is None:
            return range(len(self.slots))
        buckets = (self._batches[number].fetched.bucket for number, _ in self.slots)
        return [place for place, other in enumerate(buckets) if other == bucket]

    def _take(self, place: int) -> Drawn:
        number, copy = self.slots[place]
        self.slots[place] = self.slots[-1]
        self.slots.pop()
        cached = self._batches[number]
        copies = cached.fetched.copies
        is_fresh = cached.copies_left == len(copies)
        cached.copies_left -= 1
        if not cached.copies_left:
            self.nbytes -= self._batches.pop(number).nbytes
        return Drawn(copies[copy], cached.fetched, is_fresh)

    def state_dict(self) -> dict[str, Any]:
        cached = [(number, batch.state_before) for number, batch in self._batches.items()]
        return {
            "slots": list(self.slots),
            "waiting": list(self._waiting),
            "marks": [*cached, self._next],
            "draws": self._draws,
            "is_draining": self.is_draining,
        }

    @staticmethod
    def state_at_start(source_state: Any) -> dict[str, Any]:
        return {"slots": [], "waiting": [], "marks": [(0, source_state)], "draws": 0, "is_draining": False}

    def _refill(self, state: dict[str, Any]) -> None:
        self.slots = [(number, copy) for number, copy in state["slots"]]
        self._waiting = deque((number, copy) for number, copy in state["waiting"])
        self._draws = state["draws"]
        self.is_draining = state["is_draining"]
        *cached, self._next = state["marks"]
        for number, state_before in cached:
            copies = [copy for batch, copy in (*self.slots, *self._waiting) if batch == number]
            fetched = next(self.source, None)
            if fetched is None or max(copies) >= len(fetched.copies):
                raise RuntimeError(f"Cannot refill the cache: batch {number} is not what it was at the checkpoint.")
            self._keep(number, fetched, state_before, len(copies))


def serve(entries: Sequence[Drawn], joins: bool) -> Any:
    """One batch from these entries, which may be changed in place without changing any other."""
    return join([entry.batch for entry in entries]) if joins else private_copy(entries[0].batch)


def numbers_from(bookmarks: Sequence[Bookmark]) -> Iterator[int]:
    """The batches to fetch after a resume at `bookmarks`: those that were cached, and then all that follow."""
    *cached, following = (number for number, _ in bookmarks)
    return itertools.chain(cached, itertools.count(following))


def revisit(
    open_at: Callable[[Bookmark], Iterator[T]], bookmarks: Sequence[Bookmark], can_seek: bool
) -> Iterator[tuple[int, T]]:
    """(number, item) for `numbers_from(bookmarks)`.

    A source that cannot seek is opened once, at the first bookmark. What lies between them is read and discarded.
    """
    states = dict(bookmarks)
    items = None
    position = -1
    for number in numbers_from(bookmarks):
        if items is None or (can_seek and position != number):
            items = open_at((number, states[number]))
            position = number
        skipped = number - position
        found = list(itertools.islice(items, skipped, skipped + 1))
        if not found:
            return
        position = number + 1
        yield number, found.pop()
