"""What `CachedReplayDataLoader` fetches from: one pass over any iterable, read a little ahead by a thread."""

import itertools
import logging
import multiprocessing
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from typing import Any

import torch
from torch.utils.data import DataLoader

from pimm.datasets.loading.feed import restarted_if_spent
from pimm.datasets.protocol import has_state
from pimm.datasets.replay.cache import Fetched, Mark, numbers_of, revisit
from pimm.datasets.replay.copies import Copier
from pimm.utils.seeding import derive_seed, preserved_rng, seed_host
from pimm.utils.torch_compat import forget_workers, stop_workers
from pimm.utils.watchdog import OperationWatchdog

logger = logging.getLogger("pimm")

_AHEAD = 2
_CLOSING_SECONDS = 1.0


def state_of(source: Any) -> Any:
    return deepcopy(source.state_dict()) if has_state(source) else None


class ThreadedSource(Iterator[Fetched]):
    """The batches at `marks` and all that follow. `position` is (seed, rank, pass).

    The thread is a daemon, so one that is blocked in the source never holds up the interpreter.
    """

    def __init__(
        self,
        source: Any,
        copier: Copier,
        position: tuple[int, int, int],
        marks: list[Mark],
        watchdog: OperationWatchdog,
    ) -> None:
        self.source, self.copier, self.position, self.watchdog = source, copier, position, watchdog
        self._is_stateful = has_state(source)
        self._length: int | None = None
        with suppress(TypeError):
            self._length = len(source)
        self._iterator: Any = None
        self._workers: set[Any] = set()
        self._ready: deque[tuple[int, Any, Any]] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._has_ended = self._is_closed = False
        name = f"pimm-{watchdog.name}-reader"
        self._thread = threading.Thread(target=self._work, args=(marks,), name=name, daemon=True)
        # A torch loader draws its seeds up to its first batch, so the global generators are lent to it until then.
        with preserved_rng():
            seed_host(derive_seed("replay source", *position))
            try:
                self._rewind(marks[0])
            except Exception as error:
                raise self._failure("fetching from the source", error) from error
            self._thread.start()
            self._wait()

    def _rewind(self, first: Mark) -> None:
        seed, _, pass_index = self.position
        if first[1] is not None and first[0] == 0:  # It was taken before `set_epoch`.
            self.source.load_state_dict(deepcopy(first[1]))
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

    def _work(self, marks: list[Mark]) -> None:
        try:
            for item in self._read(marks):
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._ready) < _AHEAD or self._is_closed)
                if self._is_closed:
                    break
        except BaseException as error:
            self._error = None if self._is_closed else error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _read(self, marks: list[Mark]) -> Iterator[tuple[int, Any, Any]]:
        batches = self._batches(marks)
        while True:
            try:
                with self.watchdog.watch("fetching from the source"):
                    found = next(batches, None)
            except Exception as error:
                raise self._failure("fetching from the source", error) from error
            if found is None or self._is_closed:
                return
            number, (batch, after) = found
            yield number, batch if self.copier.needs_globals else self._copies(batch, number), after

    def _batches(self, marks: list[Mark]) -> Iterator[tuple[int, tuple[Any, Any]]]:
        if not isinstance(self.source, Sequence):
            return revisit(self._open_at, marks, self._is_stateful)
        numbers = itertools.takewhile(len(self.source).__gt__, numbers_of(marks))
        return ((number, (self.source[number], None)) for number in numbers)

    def _open_at(self, mark: Mark) -> Iterator[tuple[Any, Any]]:
        number, state = mark
        if state is not None and number:
            self.source.load_state_dict(deepcopy(state))
        if self._iterator is None or self._is_stateful:
            self._iterator = restarted_if_spent(self.source) if state is not None and not number else iter(self.source)
        for batch in itertools.islice(self._iterator, 0 if self._is_stateful else number, None):
            yield batch, state_of(self.source)

    # On either.

    def _copies(self, batch: Any, number: int) -> list[Any]:
        try:
            with self.watchdog.watch("the augmentation function"):  # noqa: SIM117
                with preserved_rng() if self.copier.needs_globals else nullcontext():
                    return self.copier(batch, *self.position, number, self._length)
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
        return Fetched(self._copies(content, number) if self.copier.needs_globals else content, after)

    def check(self) -> None:
        """Raise the thread's error, once."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        """End the thread, and the source's workers."""
        with self._changed:
            was_closed, self._is_closed = self._is_closed, True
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
