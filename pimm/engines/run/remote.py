"""A run whose `save_path` is a URL. Each machine works in a folder of its own, which is uploaded in the background."""

import filecmp
import hashlib
import logging
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pimm.checkpoint import unsent
from pimm.checkpoint.remote_store import RemoteStore
from pimm.checkpoint.saver import Saver
from pimm.checkpoint.uploading import UploadingSaver
from pimm.config import Config
from pimm.config.run_record import CONFIG, RECORD, read_record
from pimm.engines.run.data_digest import DataDigest
from pimm.engines.run.folder import LOGS, RunDir
from pimm.engines.run.mirror import Mirror, fetch_indexes, local_files, upload_files
from pimm.utils import comm
from pimm.utils.errors import StorageError
from pimm.utils.fs import AnyPath, RemotePath, absolute, cache, is_url
from pimm.utils.watchdog import OperationWatchdog

logger = logging.getLogger("pimm")


def run_dir_of(cfg: Config) -> RunDir:
    return RemoteRunDir(cfg) if is_url(cfg.save_path) else RunDir(cfg)


class RemoteRunDir(RunDir):
    """`path` is the local folder. From `claim` to `release` it is also `cfg.save_path`, for hooks to write to."""

    path: Path

    def __init__(self, cfg: Config) -> None:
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
        """It first uploads what earlier jobs on these machines could not."""
        cache.forget_carried()
        comm.on_main(self._fetch_folder)
        leftovers = sorted(set(self._jobs.glob("*")) - {self._job}) if comm.get_local_rank() == 0 else []
        for checkpoint in (path for job in leftovers for path in unsent.find(job)):
            unsent.send(self.store, checkpoint)
        comm.synchronize()
        is_settled = comm.on_main(self._take_over, leftovers)
        for job in leftovers:
            if is_settled or not unsent.find(job):
                shutil.rmtree(job, ignore_errors=True)
        self.earlier = comm.on_main(self._claim)
        self.record = dict(self.earlier)
        if comm.get_local_rank() == 0:
            fetch_indexes(self.url)
        self.path.mkdir(parents=True, exist_ok=True)
        self.cfg.save_path = str(self.path)
        comm.synchronize()

    def _fetch_folder(self) -> None:
        self._mirror = Mirror(self.path, self.url)
        self.path.mkdir(parents=True, exist_ok=True)
        self._mirror.download([RECORD, CONFIG, *LOGS])

    def _take_over(self, jobs: list[Path]) -> bool:
        """Upload the files that these jobs left, and list their checkpoints. Returns whether all could be listed."""
        assert self._mirror is not None
        if any([self._adopt_files(job) for job in jobs]):
            self._mirror.sync()
        run_id = read_record(self.path).get("run_id")
        return all([unsent.publish(self.store, unsent.find(job), run_id) for job in jobs])

    def _adopt_files(self, job: Path) -> bool:
        """Copy an earlier job's files into this one's folder. After a later job, only those that it lacks."""
        folder = job / self.url.name
        left = read_record(folder)
        current = read_record(self.path)
        if left.get("job") != job.name:  # It never opened the run.
            return False
        is_latest = current.get("job") in (left["job"], left["job_before"])
        if not is_latest and current.get("run_id") != left["run_id"]:
            return False
        names = [name for name in local_files(folder) if is_latest or not (self.path / name).exists()]
        for name in names:
            _copy_if_different(folder / name, self.path / name)
        return bool(names)

    def open(
        self, stored: Config, metadata: Mapping[str, Any], data: DataDigest, resumed: AnyPath | None, step: int
    ) -> str:
        assert self._mirror is not None
        self._mirror.lease.confirm()  # Setting up may have taken long.
        jobs = {"job": self._job.name, "job_before": read_record(self.path).get("job")}
        folder = super().open(stored, {**metadata, **jobs}, data, resumed, step)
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
                    raise StorageError(
                        f"The last logs and results stay in {self.path}, for the next job here to upload: {error}"
                    ) from error
                logger.warning(f"The last logs are only in {self.path}: {error}")
        elif comm.get_local_rank() == 0 and not has_failed and not (self.path / RECORD).exists():
            upload_files(self.path, self.url, local_files(self.path))  # What hooks wrote on a further machine.
            shutil.rmtree(self._job, ignore_errors=True)
        if not has_failed:
            comm.synchronize()
        self.release()

    def release(self) -> None:
        super().release()
        mirror = self._mirror
        self._mirror = None
        if self.cfg.save_path == str(self.path):
            self.cfg.save_path = self.location
        if mirror is not None:
            mirror.release()
            if not self._has_unsent_files and not unsent.find(self._job):
                shutil.rmtree(self._job, ignore_errors=True)


def _copy_if_different(source: Path, target: Path) -> None:
    if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
