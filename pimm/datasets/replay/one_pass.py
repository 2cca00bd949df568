"""One pass of `CachedReplayDataLoader` over its source."""

import atexit
import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any

import torch
from torch.utils.data import DataLoader

from pimm.datasets.feed import has_state, restarted_if_spent
from pimm.datasets.replay.background import Background
from pimm.datasets.replay.cache import Fetched, Mark, ReplayCache, numbers_of, revisit
from pimm.datasets.replay.storage import bytes_of
from pimm.datasets.workers import forget_workers
from pimm.utils import comm
from pimm.utils.seeding import derive_seed, preserved_rng, seed_host

_open: "weakref.WeakSet[ReplayPass]" = weakref.WeakSet()


def state_of(source: Any) -> Any:
    return deepcopy(source.state_dict()) if has_state(source) else None


class ReplayPass:
    """`_read` runs in the background, and all else on the consuming thread."""

    def __init__(self, loader: Any) -> None:
        self.source: Any = loader.data_loader
        self.name, self.copier, self.watchdog = loader.name, loader.copier, loader.watchdog
        self.position = (loader.seed, comm.get_rank(), loader.epoch)
        seed = derive_seed("replay draws", *self.position)
        self.cache = ReplayCache(loader.cache_size, loader.max_bytes, seed, self._fetch)
        self._is_stateful = has_state(self.source)
        self._length: int | None = None
        with suppress(TypeError):
            self._length = len(self.source)
        self._iterator: Any = None
        self._background: Background | None = None
        self._first: list[Any] = []
        self._is_stopped = False

    def start(self, state: dict[str, Any] | None) -> None:
        """A torch loader draws its seeds up to its first batch, so the global generators are lent to it until then."""
        is_new = state is None
        state = state or ReplayCache.state_at_start(state_of(self.source))
        marks = [(0, None)] if is_new else state["marks"]
        _open.add(self)
        with preserved_rng():
            seed_host(derive_seed("replay source", *self.position))
            try:
                if marks[0][1] is not None and marks[0][0] == 0:  # It was taken before `set_epoch`.
                    self.source.load_state_dict(deepcopy(marks[0][1]))
                self._rewind()
                if isinstance(self.source, DataLoader) and not self._is_stateful:
                    self._iterator = iter(self.source)  # Its workers are forked from this thread.
            except Exception as error:
                raise self._failure("fetching from the source", error) from error
            self._background = Background(self._read(marks), f"pimm-{self.name}-reader")
            self._first.append(self._background.take())
        self.cache.refill(state)

    def _rewind(self) -> None:
        seed, _, epoch = self.position
        for part in (self.source, getattr(self.source, "sampler", None), getattr(self.source, "dataset", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if isinstance(generator := getattr(self.source, "generator", None), torch.Generator):
            generator.manual_seed(derive_seed(seed, "replay shuffle", epoch))

    def _open_at(self, mark: Mark) -> Iterator[tuple[Any, Any]]:
        number, state = mark
        if state is not None and number:
            self.source.load_state_dict(deepcopy(state))
        if self._iterator is None or self._is_stateful:
            self._iterator = restarted_if_spent(self.source) if state is not None and not number else iter(self.source)
        for batch in itertools.islice(self._iterator, 0 if self._is_stateful else number, None):
            yield batch, state_of(self.source)

    def _batches(self, marks: list[Mark]) -> Iterator[tuple[int, tuple[Any, Any]]]:
        if not isinstance(self.source, Sequence):
            return revisit(self._open_at, marks, self._is_stateful)
        numbers = itertools.takewhile(len(self.source).__gt__, numbers_of(marks))
        return ((number, (self.source[number], None)) for number in numbers)

    def _read(self, marks: list[Mark]) -> Iterator[tuple[int, Any, Any]]:
        batches = self._batches(marks)
        while True:
            try:
                with self.watchdog.watch("fetching from the source"):
                    found = next(batches, None)
            except Exception as error:
                raise self._failure("fetching from the source", error) from error
            if found is None:
                return
            number, (batch, after) = found
            yield number, batch if self.copier.needs_globals else self._copies(batch, number), after

    def _copies(self, batch: Any, number: int) -> list[Any]:
        try:
            with ExitStack() as stack:
                stack.enter_context(self.watchdog.watch("the augmentation function"))
                if self.copier.needs_globals:
                    stack.enter_context(preserved_rng())
                return self.copier(batch, *self.position, number, self._length)
        except Exception as error:
            raise self._failure(f"the augmentation function, on batch {number},", error) from error

    def _failure(self, stage: str, error: Exception) -> RuntimeError:
        return RuntimeError(f"{self.name}: {stage} failed: {type(error).__name__}: {error}")

    def _fetch(self) -> Fetched | None:
        item = self._first.pop() if self._first else self._background.take() if self._background else None
        self.check()
        if item is None:
            return None
        number, content, after = item
        copies = self._copies(content, number) if self.copier.needs_globals else content
        return Fetched(copies, bytes_of(copies), after)

    def draw(self, count: int) -> list[Any]:
        self.check()
        drawn = self.cache.draw(count)
        return [] if self._is_stopped else [entry.batch for entry in drawn]

    def check(self) -> None:
        if self._background is not None and self._background.error is not None:
            error, self._background.error = self._background.error, None
            raise error

    def stop(self) -> None:
        if self._background is not None and not self._is_stopped:
            self._is_stopped = True
            self._background.close(self._iterator)
            forget_workers(self.source)
            self._iterator = None
            self.watchdog.close()


@atexit.register
def _stop_all() -> None:
    for own in list(_open):
        own.stop()
