"""Runs loading in worker processes or, with none, on the calling thread. Both give the same results.

Each worker has a pipe of its own, so one that dies in the middle of a message shows as the end of that pipe and cannot
hang a reader. Workers ignore the signals that stop a run, and exit when their parent dies.
"""

import atexit
import itertools
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing import connection, util
from typing import Any, NamedTuple

import torch
from torch import multiprocessing

from pimm.datasets import tally
from pimm.datasets.loading.samples import now_loading
from pimm.datasets.loading.shared_batches import Failure, WorkerTraceback, pack, pin
from pimm.utils import torch_compat
from pimm.utils.errors import format_error
from pimm.utils.process import STOP_SIGNALS, exit_with_parent

_pools: "weakref.WeakSet[_Pool]" = weakref.WeakSet()


class Workers(NamedTuple):
    """How many processes load for this rank, and how."""

    processes: int = 0
    prefetch: int | None = None
    pin_memory: bool = False


class Reader(Iterator[Any]):
    """An iterator over loaded items, none of which may be None. Build one with `map` or `produce`, and `close` it."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    @staticmethod
    def map(function: Callable[[Any], Any], positions: Iterable[Any], workers: Workers) -> "Reader":
        """`function(position)` for each position, in order."""
        return _Pool(function, positions, workers) if workers.processes else Reader(map(function, positions))

    @staticmethod
    def produce(produce: Callable[[], Iterator[Any]], workers: Workers) -> "Reader":
        """The items of `produce()`, from one worker at most."""
        return Reader.map(_Next(produce), itertools.count(), workers._replace(processes=min(workers.processes, 1)))

    def __next__(self) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a worker: sums depend on the number of threads.
        try:
            item = next(self._items, None)
        except Exception:
            tally.collect()  # They belong to the step that failed.
            raise
        finally:
            torch.set_num_threads(threads)
        if item is None:
            raise StopIteration
        return item

    def whereabouts(self) -> str:
        """What holds up the next item. Another thread may ask."""
        return now_loading()

    def close(self) -> None:
        self._items = iter(())


class _Next:
    """A function that ignores its argument, and gives the next item of `produce()` or else None."""

    def __init__(self, produce: Callable[[], Iterator[Any]]) -> None:
        self.produce = produce
        self._items: Iterator[Any] | None = None

    def __call__(self, _: Any) -> Any:
        self._items = self._items or self.produce()
        return next(self._items, None)


def _serve(function: Callable[[Any], Any], pipe: Any, probe: Any, parent: int, number: int, count: int) -> None:
    """The life of a worker."""
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    exit_with_parent(parent)
    torch.set_num_threads(1)
    torch_compat.declare_worker(number, count)
    threading.Thread(target=_answer, args=(probe, threading.get_ident()), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            position = pipe.recv()
            try:
                message = pack(function(position))
            except Exception as error:
                message = pack(Failure.of(error))
            pipe.send_bytes(message)


def _answer(probe: Any, thread: int) -> None:
    with suppress(EOFError, ConnectionError):
        while probe.recv():
            frames = traceback.extract_stack(sys._current_frames()[thread])
            start = max(place for place, frame in enumerate(frames) if frame.name == _serve.__name__)
            probe.send("".join(traceback.format_list(frames[start:])) + now_loading())


class _Worker:
    def __init__(self, function: Callable[[Any], Any], number: int, count: int) -> None:
        self.pipe, pipe = multiprocessing.Pipe()
        self.probe, probe = multiprocessing.Pipe()
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        arguments = (function, pipe, probe, os.getpid(), number, count)
        self.process = multiprocessing.Process(
            target=_serve, args=arguments, name=f"loader worker {number}", daemon=True
        )
        with pipe, probe:
            self.process.start()

    def failure(self, error: Exception) -> Failure:
        """Why its next result could not be received."""
        self.process.join(1)
        if (status := self.process.exitcode) is None:
            return Failure.of(error)
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = " The machine may have run out of memory." if status in (-signal.SIGKILL, -signal.SIGBUS) else ""
        message = f"The {self.process.name} (pid {self.process.pid}) {cause}.{hint} num_worker=0 loads without workers."
        return Failure(RuntimeError, message, format_error(error))


def _receive(workers: list[_Worker], gpu: int | None, pins: bool) -> None:
    """Unpickle and pin on a thread, so that training does neither. It ends with the last worker."""
    if gpu is not None:
        torch.cuda.set_device(gpu)
    alive: dict[Any, _Worker] = {worker.pipe: worker for worker in workers}
    while alive:
        for pipe in connection.wait(alive):
            try:
                item = pickle.loads(pipe.recv_bytes())  # type: ignore[union-attr]
                alive[pipe].results.put(pin(item) if pins else item)
            except Exception as error:
                alive.pop(pipe).results.put(error)


class _Pool(Reader):
    """Sends the positions to the workers in turn, a few ahead."""

    def __init__(self, function: Callable[[Any], Any], positions: Iterable[Any], workers: Workers) -> None:
        self._pid = os.getpid()
        self._workers: list[_Worker] = []
        self._awaited: deque[_Worker] = deque()
        self._receiver: threading.Thread | None = None
        _pools.add(self)
        util.get_temp_dir()  # The workers' sockets go here. Made by this process, it is removed when this one exits.
        # Blocked across the fork, so that no signal reaches a worker before it has learnt to ignore them.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._workers.extend(_Worker(function, number, workers.processes) for number in range(workers.processes))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        arguments = (self._workers, gpu, workers.pin_memory)
        self._receiver = threading.Thread(target=_receive, args=arguments, name="pimm-receiver", daemon=True)
        self._receiver.start()
        self._tasks = zip(itertools.cycle(self._workers), positions)
        self._submit(workers.processes * (workers.prefetch or 2))

    def _submit(self, count: int) -> None:
        for worker, position in itertools.islice(self._tasks, count):
            self._awaited.append(worker)
            with suppress(ConnectionError):  # Its death is reported when its result is due.
                worker.pipe.send(position)

    def __next__(self) -> Any:
        if not self._awaited or (item := self._awaited[0].results.get()) is None:
            self._awaited.clear()
            if (worker := next((worker for worker in self._workers if not worker.process.is_alive()), None)) is None:
                raise StopIteration
            item = EOFError()  # It had delivered all that it was asked for, and its death is no less a fault.
        else:
            worker = self._awaited.popleft()
        if isinstance(item, Exception):
            item = worker.failure(item)
        if isinstance(item, Failure):
            self.close()
            raise item.kind(item.message) from WorkerTraceback(f"\n{item.trace}")
        self._submit(1)
        return item

    def whereabouts(self) -> str:
        with suppress(IndexError, OSError, EOFError):
            worker = self._awaited[0]
            worker.probe.send(True)
            place = worker.probe.recv() if worker.probe.poll(2) else "  a call that does not let Python run."
            return f"It waits for the {worker.process.name} (pid {worker.process.pid}), which is at:\n{place}"
        return ""

    def close(self) -> None:
        workers = self._workers
        self._workers = []
        self._awaited.clear()
        if os.getpid() != self._pid:
            return
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
        if self._receiver is not None:
            self._receiver.join(5)  # Longer only if a worker has forked a process that keeps its pipe open.

    __del__ = close


@atexit.register
def _close_all() -> None:
    """Before `multiprocessing` waits for them, having sent a signal that they ignore."""
    for pool in list(_pools):
        pool.close()
