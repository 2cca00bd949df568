"""A run whose `save_path` is a URL. Each machine works in a folder of its own, which is uploaded in the background."""

import hashlib
import logging
import secrets
import shutil
from pathlib import Path
from typing import Any

from pimm.checkpoint.remote_store import RemoteStore
from pimm.checkpoint.saver import Saver
from pimm.checkpoint.uploading import UploadingSaver
from pimm.engines.run.folder import LOGS, RECORD, RunDir
from pimm.engines.run.mirror import Mirror, fetch_indexes, local_files, upload_files
from pimm.utils import comm
from pimm.utils.errors import StorageError
from pimm.utils.fs import AnyPath, RemotePath, absolute, cache, is_url
from pimm.utils.watchdog import OperationWatchdog

logger = logging.getLogger("pimm")


def run_dir_of(cfg: Any) -> RunDir:
    return RemoteRunDir(cfg) if is_url(cfg.save_path) else RunDir(cfg)


class RemoteRunDir(RunDir):
    """`path` is the local folder. From `claim` to `release` it is also `cfg.save_path`, for hooks to write to."""

    path: Path

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self.url = RemotePath(absolute(cfg.save_path))
        self._jobs = cache.cache_dir("runs", hashlib.blake2b(ascii(self.url.url).encode(), digest_size=8).hexdigest())
        self._job = self._jobs / comm.broadcast(secrets.token_hex(4))
        self.path = self._job / self.url.name
        self._mirror: Mirror | None = None
        self._saver: UploadingSaver | None = None
        self._has_unsent_files = False

    @property
    def location(self) -> str:
        return str(self.url)

    @property
    def store(self) -> RemoteStore:
        return RemoteStore(self.url / "model")

    def claim(self) -> None:
        cache.forget_carried()
        self.earlier = comm.on_main(self._claim)
        self.record = dict(self.earlier)
        if comm.get_local_rank() == 0:
            for other in set(self._jobs.glob("*")) - {self._job}:  # Left by jobs that were killed.
                shutil.rmtree(other, ignore_errors=True)
            fetch_indexes(self.url)
        self.path.mkdir(parents=True, exist_ok=True)
        self.cfg.save_path = str(self.path)
        comm.synchronize()

    def _claim(self) -> dict[str, Any]:
        self._mirror = Mirror(self.path, self.url)
        self.path.mkdir(parents=True, exist_ok=True)
        self._mirror.download([RECORD, "config.py", *LOGS])
        return super()._claim()

    def open(self, cfg_to_write: Any, facts: dict[str, Any], resumed: AnyPath | None, step: int) -> str:
        assert self._mirror is not None
        self._mirror.lease.confirm()  # Setting up may have taken long.
        folder = super().open(cfg_to_write, facts, resumed, step)
        self.store.remove_remains()
        self._has_unsent_files = True
        self._mirror.start()
        return folder

    def _clear(self, path: Path) -> None:
        super()._clear(path)
        self.store.clear(deletes=self.cfg.overwrite)

    def build_saver(self, watchdog: OperationWatchdog, sharded: bool) -> Saver:
        staging = self._job / f".rank{comm.get_rank()}"
        self._saver = UploadingSaver(self.store, staging, self._mirror, watchdog, sharded)
        return self._saver

    def last_lines(self) -> list[str]:
        count = self._saver.passed_over if self._saver else 0
        return [f"Checkpoints that were not uploaded, since a newer one was ready first: {count}"] if count else []

    def finish(self, has_failed: bool) -> None:
        if not has_failed:
            comm.synchronize()
        if self._mirror is not None and self._has_unsent_files:
            try:
                self._mirror.stop()
                self._mirror.sync()
                self._has_unsent_files = False
            except StorageError as error:
                if not has_failed:
                    raise StorageError(f"The last logs and results are only in {self.path}: {error}") from error
                logger.warning(f"The last logs are only in {self.path}: {error}")
        elif comm.get_local_rank() == 0 and not has_failed and not (self.path / RECORD).exists():
            upload_files(self.path, self.url, local_files(self.path))  # What hooks wrote on a further machine.
            shutil.rmtree(self._job, ignore_errors=True)
        if not has_failed:
            comm.synchronize()
        self.release()

    def release(self) -> None:
        super().release()
        mirror, self._mirror = self._mirror, None
        if self.cfg.save_path == str(self.path):
            self.cfg.save_path = self.location
        if mirror is not None:
            mirror.release()
            if not self._has_unsent_files:
                shutil.rmtree(self._job, ignore_errors=True)
