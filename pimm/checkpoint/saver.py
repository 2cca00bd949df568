"""Saves in the background. The training thread pays for one copy in memory, and for nothing on disk."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from pimm.checkpoint.files import write_file
from pimm.checkpoint.sharded import write_folder
from pimm.checkpoint.snapshot import Snapshotter
from pimm.checkpoint.store import CheckpointStore
from pimm.utils import comm
from pimm.utils.errors import CheckpointError
from pimm.utils.fs import AnyPath, remove
from pimm.utils.watchdog import OperationWatchdog


class Saver:
    """One save at a time. If `sharded`, all ranks construct it and save together; otherwise rank 0 alone writes."""

    def __init__(self, folder: AnyPath, watchdog: OperationWatchdog, sharded: bool = False) -> None:
        self.folder = folder
        self.watchdog = watchdog
        self._group = comm.new_host_group() if sharded else None
        self._snapshotter = Snapshotter()
        self._thread: threading.Thread | None = None
        self._error: CheckpointError | None = None

    def reserve(self, state: dict[str, Any]) -> None:
        """Have the memory for the first save taken in the background."""
        if self._group is not None or comm.is_main_process():
            self._snapshotter.reserve(state, shards_only=not comm.is_main_process())

    def save(
        self,
        state: dict[str, Any],
        step: int | None,
        names: Sequence[str] = (),
        keep_last: int = 2,
        log_marks: Future[dict[str, Any]] | None = None,
    ) -> None:
        """Snapshot `state` and start writing it. It is published only after `log_marks`, so no log lags behind it."""
        if self._group is None and not comm.is_main_process():
            return
        self._join()
        self.check()
        content, shards = self._snapshotter.take(state, shards_only=not comm.is_main_process())
        arguments = (content, shards, step, names, keep_last, log_marks)
        self._thread = threading.Thread(target=self._write, args=arguments, name="pimm-saver")
        self._thread.start()

    def _write(
        self,
        content: dict[str, Any],
        shards: dict[str, Any],
        step: int | None,
        names: Sequence[str],
        keep_last: int,
        log_marks: Future[dict[str, Any]] | None,
    ) -> None:
        try:
            with self.watchdog.watch("writing a checkpoint"):
                content["log_marks"] = log_marks.result() if log_marks else {}
                self._store(content, shards, step, names, keep_last)
        except Exception as error:
            self._fail(content["global_step"], error)

    def _store(
        self, content: dict[str, Any], shards: dict[str, Any], step: int | None, names: Sequence[str], keep_last: int
    ) -> None:
        raise NotImplementedError

    def _fail(self, step: int, cause: Exception, remark: str = "") -> None:
        error = CheckpointError(
            f"The checkpoint of step {step} was not saved in {self.folder}: {type(cause).__name__}: {cause}{remark}"
        )
        error.__cause__ = cause
        self._error = error

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._error is not None:
            error = self._error
            self._error = None
            raise error

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def wait(self) -> None:
        """Return once the last save is on disk."""
        self._join()
        self.check()


class BackgroundSaver(Saver):
    """Saves to a folder that all ranks share."""

    def __init__(self, store: CheckpointStore, watchdog: OperationWatchdog, sharded: bool = False) -> None:
        super().__init__(store.folder, watchdog, sharded)
        self.store = store

    def _store(
        self, content: dict[str, Any], shards: dict[str, Any], step: int | None, names: Sequence[str], keep_last: int
    ) -> None:
        scratch = self.store.scratch()
        is_main = comm.is_main_process()
        try:
            if is_main:
                remove(scratch)
            if self._group is None:
                write_file(scratch, content)
            else:
                if is_main:
                    scratch.mkdir()
                dist.barrier(group=self._group)
                write_folder(scratch, content, shards, self._group)
            if is_main:
                self.store.publish(step, names, keep_last)
        finally:
            if is_main:
                with suppress(OSError):
                    remove(scratch)
