"""What `CachedReplayDataLoader` fetches from: one pass over any iterable, read a little ahead by a thread."""

import itertools
import logging
import multiprocessing
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from pimm.datasets.loading.feed import restarted_if_spent
from pimm.datasets.protocol import has_state
from pimm.datasets.replay.cache import Bookmark, Fetched, numbers_from, revisit
from pimm.datasets.replay.copies import Copier, PassKey
from pimm.utils.seeding import derive_seed, preserved_rng, seed_host
from pimm.utils.torch_compat import forget_workers, stop_workers
from pimm.utils.watchdog import OperationWatchdog

logger = logging.getLogger("pimm")

_AHEAD = 2
_CLOSING_SECONDS = 1.0


class _Read(NamedTuple):
    """What the thread hands over: a batch's copies or, if the copier needs the global generators, the batch itself."""

    number: int
    content: Any
    state_after: Any


def state_of(source: Any) -> Any:
    """A snapshot of the source's state, or None if it has none."""
    return deepcopy(source.state_dict()) if has_state(source) else None


class ThreadedSource(Iterator[Fetched]):
    """The batches at `bookmarks`, and all that follow in the pass `key`.

    The thread is a daemon, so one that is blocked in the source never holds up the interpreter.
    """

    def __init__(
        self,
        source: Any,
        copier: Copier,
        key: PassKey,
        bookmarks: list[Bookmark],
        watchdog: OperationWatchdog,
    ) -> None:
        self.source = source
        self.copier = copier
        self.key = key
        self.watchdog = watchdog
        self._is_stateful = has_state(source)
        self._length: int | None = None
        with suppress(TypeError):
            self._length = len(source)
        self._iterator: Iterator[Any] | None = None
        self._workers: set[BaseProcess] = set()
        self._ready: deque[_Read] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._has_ended = False
        self._is_closed = False
        name = f"pimm-{watchdog.name}-reader"
        self._thread = threading.Thread(target=self._work, args=(bookmarks,), name=name, daemon=True)
        # A torch loader draws its seeds up to its first batch, so the global generators are lent to it until then.
        with preserved_rng():
            seed_host(derive_seed("replay source", *key))
            try:
                self._rewind(bookmarks[0])
            except Exception as error:
                raise self._failure("fetching from the source", error) from error
            self._thread.start()
            self._wait()

    def _rewind(self, first: Bookmark) -> None:
        """Put the source at the start of the pass, with that pass's shuffle."""
        seed, _, pass_index = self.key
        number, state = first
        if state is not None and number == 0:  # It was taken before `set_epoch`.
            self.source.load_state_dict(deepcopy(state))
        for part in (self.source, getattr(self.source, "sampler", None), getattr(self.source, "dataset", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(pass_index)
        if isinstance(generator := getattr(self.source, "generator", None), torch.Generator):
            generator.manual_seed(derive_seed(seed, "replay shuffle", pass_index))
        if isinstance(self.source, DataLoader) and not self._is_stateful:
            others = set(multiprocessing.active_children())
            self._iterator = iter(self.source)  # Its workers are forked from this thread.
            self._workers = set(multiprocessing.active_children()) - others

    # On the thread.

    def _work(self, bookmarks: list[Bookmark]) -> None:
        try:
            for item in self._read(bookmarks):
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._ready) < _AHEAD or self._is_closed)
                if self._is_closed:
                    break
        except BaseException as error:
            if not self._is_closed:
                self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _read(self, bookmarks: list[Bookmark]) -> Iterator[_Read]:
        batches = self._batches(bookmarks)
        while True:
            try:
                with self.watchdog.watch("fetching from the source"):
                    found = next(batches, None)
            except Exception as error:
                raise self._failure("fetching from the source", error) from error
            if found is None or self._is_closed:
                return
            number, (batch, after) = found
            content = batch if self.copier.needs_globals else self._copies(batch, number)
            yield _Read(number, content, after)

    def _batches(self, bookmarks: list[Bookmark]) -> Iterator[tuple[int, tuple[Any, Any]]]:
        """Each batch's number, with the batch and the source's state after it."""
        if not isinstance(self.source, Sequence):
            return revisit(self._open_at, bookmarks, self._is_stateful)
        length = len(self.source)
        numbers = itertools.takewhile(lambda number: number < length, numbers_from(bookmarks))
        return ((number, (self.source[number], None)) for number in numbers)

    def _open_at(self, bookmark: Bookmark) -> Iterator[tuple[Any, Any]]:
        number, state = bookmark
        if state is not None and number > 0:
            self.source.load_state_dict(deepcopy(state))
        if self._iterator is None or self._is_stateful:
            is_between_passes = state is not None and number == 0
            self._iterator = restarted_if_spent(self.source) if is_between_passes else iter(self.source)
        skipped = 0 if self._is_stateful else number
        for batch in itertools.islice(self._iterator, skipped, None):
            yield batch, state_of(self.source)

    # On either.

    def _copies(self, batch: Any, number: int) -> list[Any]:
        generators = preserved_rng() if self.copier.needs_globals else nullcontext()
        try:
            with self.watchdog.watch("the augmentation function"), generators:
                return self.copier(batch, self.key, number, self._length)
        except Exception as error:
            raise self._failure(f"the augmentation function, on batch {number},", error) from error

    def _failure(self, stage: str, error: Exception) -> RuntimeError:
        return RuntimeError(f"{self.watchdog.name}: {stage} failed: {type(error).__name__}: {error}")

    # On the consuming thread.

    def _wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._has_ended or self._is_closed)

    def __next__(self) -> Fetched:
        self._wait()
        self.check()
        with self._changed:
            if not self._ready or self._is_closed:
                raise StopIteration
            number, content, after = self._ready.popleft()
            self._changed.notify_all()
        copies = self._copies(content, number) if self.copier.needs_globals else content
        return Fetched(copies, after)

    def check(self) -> None:
        """Raise the thread's error, once."""
        if (error := self._error) is not None:
            self._error = None
            raise error

    def close(self) -> None:
        """End the thread, and the source's workers."""
        with self._changed:
            was_closed = self._is_closed
            self._is_closed = True
            self._changed.notify_all()
        if was_closed or self._thread is threading.current_thread():
            return
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            logger.warning(f"{self._thread.name}: its source is blocked. The thread ends when that call returns.")
            for worker in self._workers:
                worker.terminate()
                worker.join()
        else:
            stop_workers(self._iterator)
            forget_workers(self.source)
        self.watchdog.close()
