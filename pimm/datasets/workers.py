"""Runs loading in torch's worker processes or, with none, on the calling thread. Both give the same results.

Workers ignore the signals that stop a run, since the trainer decides when to stop, and exit when their parent dies.
"""

import atexit
import io
import os
import pickle
import signal
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pimm.datasets import tally
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.process import STOP_SIGNALS, exit_with_parent

_INLINE_BYTES = 2**17
_open: "weakref.WeakSet[Reader]" = weakref.WeakSet()


class Workers(NamedTuple):
    """How many processes load for this rank, and how."""

    processes: int = 0
    prefetch: int | None = None
    pin_memory: bool = False


class _Failure(NamedTuple):
    """An error as text, because the exception itself may not survive pickling."""

    kind: type[Exception]
    message: str
    trace: str


class WorkerTraceback(Exception):
    """The traceback of an error in a loader worker."""


def _tensor_of(array: Any, strides: tuple[int, ...]) -> torch.Tensor:
    """In torch's own memory, because the alignment of an operand can change the order of a sum."""
    values = torch.from_numpy(array)
    return torch.empty_strided(array.shape, strides, dtype=values.dtype, device="cpu").copy_(values)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        # Passing a shared-memory handle costs far more than copying a small tensor through the pipe.
        if type(value) is torch.Tensor and value.layout is torch.strided and value.nbytes <= _INLINE_BYTES:
            try:
                if value.is_contiguous():  # Other layouts choose other kernels, so they must arrive as they are.
                    return _tensor_of, (value.numpy(), value.stride())
            except (TypeError, RuntimeError):
                pass
        return NotImplemented


class _Parcel:
    """Pickled at once, where a failure can be reported. The queue's own thread would drop it and leave us waiting."""

    def __init__(self, value: Any) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer, 4).dump(value)
        self.payload = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.payload,)


def _failure(error: Exception) -> _Failure:
    trace = "".join(traceback.format_exception(error)).rstrip()
    for kind in (ConfigError, SampleError):
        if isinstance(error, kind):
            return _Failure(kind, str(error), trace)
    return _Failure(RuntimeError, f"Loading failed in a worker: {type(error).__name__}: {error}", trace)


class _Mapped(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, position: Any) -> Any:
        try:
            return _Parcel(self.function(position))
        except Exception as error:
            return _failure(error)


class _Produced(IterableDataset[Any]):
    def __init__(self, produce: Callable[[], Iterator[Any]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from map(_Parcel, self.produce())
        except Exception as error:
            yield _failure(error)


def _start_worker(parent: int, worker_id: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    exit_with_parent(parent)


def _unchanged(value: Any) -> Any:
    return value


class Reader:
    """An iterator over loaded items. Build one with `map` or `produce`, and `close` it."""

    def __init__(self, items: Iterator[Any], in_workers: bool) -> None:
        self._items: Any = items
        self._in_workers = in_workers
        self._pid = os.getpid()
        _open.add(self)

    @classmethod
    def map(cls, function: Callable[[Any], Any], positions: Iterable[Any], workers: Workers) -> "Reader":
        """`function(position)` for each position, in order."""
        if not workers.processes:
            return cls(map(function, positions), False)
        return cls._start(_Mapped(function), workers, sampler=positions)

    @classmethod
    def produce(cls, produce: Callable[[], Iterator[Any]], workers: Workers) -> "Reader":
        """The items of `produce()`, from one worker at most."""
        if not workers.processes:
            return cls(produce(), False)
        return cls._start(_Produced(produce), workers._replace(processes=1))

    @classmethod
    def _start(cls, dataset: Any, workers: Workers, sampler: Any = None) -> "Reader":
        # Blocked across the fork, so that no signal reaches a worker before it has learnt to ignore them.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                loader = DataLoader(
                    dataset,
                    batch_size=None,
                    sampler=sampler,
                    num_workers=workers.processes,
                    collate_fn=_unchanged,
                    pin_memory=workers.pin_memory,
                    worker_init_fn=partial(_start_worker, os.getpid()),
                    generator=torch.Generator(),
                    prefetch_factor=workers.prefetch,
                )
                return cls(iter(loader), True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        if self._in_workers:
            item = next(self._items)
            if isinstance(item, _Failure):
                raise item.kind(item.message) from WorkerTraceback(f"\n{item.trace}")
            return item
        threads = torch.get_num_threads()
        if threads > 1:
            torch.set_num_threads(1)  # As in a worker: sums depend on the number of threads.
        try:
            return next(self._items)
        except Exception:
            tally.collect()  # They belong to the step that failed.
            raise
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def is_ready(self) -> bool:
        """Whether a worker has delivered something that `next` has not taken yet."""
        items = self._items
        return self._in_workers and (
            len(items._task_info.get(items._rcvd_idx, ())) == 2 or not items._data_queue.empty()
        )

    def close(self) -> None:
        items, self._items = self._items, iter(())
        if os.getpid() == self._pid:
            stop_workers(items)


def stop_workers(items: Any) -> None:
    """Stop the workers of an iterator of torch's `DataLoader`, also those that are stuck in a read."""
    if not hasattr(items, "_shutdown_workers"):
        return
    if items._worker_pids_set:  # Or torch would report the kill below as a crash.
        torch._C._remove_worker_pids(id(items))
        items._worker_pids_set = False
    killer = threading.Timer(0.2, lambda: [worker.kill() for worker in items._workers])
    killer.start()
    try:
        items._shutdown_workers()
    finally:
        killer.cancel()
        killer.join()


def forget_workers(loader: Any) -> None:
    """End the persistent workers of a `DataLoader`. They would carry their seeds from one pass into the next."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        stop_workers(loader._iterator)
        loader._iterator = None


@atexit.register
def _close_all() -> None:
    for reader in list(_open):
        reader.close()
