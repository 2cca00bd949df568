"""Saves to object storage: first to the local disk, as any save, and from there on a second thread.

So a save never waits for an upload. Each rank uploads the files that it wrote, and rank 0 lists the checkpoint once
all have. When saves come faster than uploads, one that is still waiting gives way to the next, if that takes its names.
A checkpoint that is not uploaded stays on the disk with a note, by which the next job finds it.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from pimm.checkpoint import unsent
from pimm.checkpoint.files import write_file
from pimm.checkpoint.remote_store import Listed, RemoteStore, unique_name
from pimm.checkpoint.saver import Saver
from pimm.checkpoint.sharded import write_folder
from pimm.checkpoint.store import LAST, position_of
from pimm.utils import comm
from pimm.utils.errors import StorageError
from pimm.utils.watchdog import OperationWatchdog


class RunFiles(Protocol):
    """The rest of the run's folder, on rank 0."""

    def sync(self) -> None:
        """Upload the logs, and make sure that the folder is still this job's."""

    def check(self) -> None:
        """Raise if the folder is known to be another job's. Makes no request."""


class _Upload(NamedTuple):
    entry: Listed
    step: int
    keep_last: int

    def replaces(self, other: "_Upload") -> bool:
        return set(other.entry.names) - {f"step_{other.step}"} <= set(self.entry.names)


class UploadingSaver(Saver):
    """`staging` is a local folder of this rank's own. `passed_over` counts the checkpoints that gave way."""

    def __init__(
        self, store: RemoteStore, staging: Path, files: RunFiles | None, watchdog: OperationWatchdog, sharded: bool
    ) -> None:
        super().__init__(store.folder, watchdog, sharded)
        self.store = store
        self.staging = staging
        self.files = files
        self.passed_over = 0
        self._upload_group = comm.new_host_group() if sharded else None
        self._pool = ThreadPoolExecutor(1, "pimm-uploader")
        self._last: Future[None] | None = None
        self._waiting: list[_Upload] = []  # Rank 0's, which decides for all.
        self._lock = threading.Lock()
        self._has_failed = False

    def _store(
        self, content: dict[str, Any], shards: dict[str, Any], step: int | None, names: Sequence[str], keep_last: int
    ) -> None:
        file = _gather(unique_name(content["global_step"], self._group is not None), self._group)[0]
        entry = Listed(file, list(names), run_id=content.get("run", {}).get("run_id"), saved_as=list(names))
        if step is not None:
            entry.names = [f"step_{step}", LAST, *names]
            entry.position = position_of(content)
        self.staging.mkdir(parents=True, exist_ok=True)
        if self._group is None:
            write_file(self.staging / file, content)
        else:
            write_folder(self.staging / file, content, shards, self._group)
        unsent.write_note(self.staging, entry, keep_last)
        upload = _Upload(entry, content["global_step"], keep_last)
        for replaced in _gather(self._enqueue(upload) if comm.is_main_process() else [], self._group)[0]:
            unsent.discard(self.staging, replaced)
        self._last = self._pool.submit(self._upload, upload)

    def _enqueue(self, upload: _Upload) -> list[str]:
        """Returns the files of the waiting checkpoints that give way to this one."""
        replaced = []
        with self._lock:
            while self._waiting and upload.replaces(self._waiting[-1]):
                replaced.append(self._waiting.pop().entry.file)
            self._waiting.append(upload)
        self.passed_over += len(replaced)
        return replaced

    def _upload(self, upload: _Upload) -> None:
        with self._lock:
            is_wanted = upload in self._waiting and not self._has_failed
            self._waiting = [other for other in self._waiting if other != upload]
        path = self.staging / upload.entry.file
        try:
            if _gather(is_wanted, self._upload_group)[0]:
                with self.watchdog.watch("uploading a checkpoint"):
                    self._together(partial(unsent.send, self.store), path)
                    self._together(self._list, upload)
                unsent.discard(self.staging, upload.entry.file)
        except Exception as error:
            self._has_failed = True  # A later checkpoint might count on a name that this one was to take.
            self._fail(upload.step, error, f" It stays in {self.staging.parent}, and the next job here uploads it.")

    def _together(self, function: Any, argument: Any) -> None:
        """Call it on every saving rank. If it fails on one, all raise."""
        error = None
        try:
            function(argument)
        except Exception as caught:
            error = caught
        problems = _gather(error and f"on rank {comm.get_rank()}, {error}", self._upload_group)
        if any(problems):
            raise error or StorageError(next(filter(None, problems)))

    def _list(self, upload: _Upload) -> None:
        if self.files is not None:
            self.files.sync()
            self.store.publish(upload.entry, upload.keep_last)

    def check(self) -> None:
        super().check()
        if self.files is not None:
            self.files.check()

    def wait(self) -> None:
        """Return once the last save is in the storage."""
        self._join()
        if self._last is not None:
            self._last.result()
        self.check()


def _gather(value: Any, group: Any) -> list[Any]:
    """The `value` of each rank in `group` or, without one, of this rank alone."""
    values = [value] * (1 if group is None else dist.get_world_size(group))
    if group is not None:
        dist.all_gather_object(values, value, group=group)
    return values
