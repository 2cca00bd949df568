"""Keeps the local working folder of a run and its copy in object storage alike, checkpoints aside."""

import io
import json
import logging
import os
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from pimm.utils.errors import StorageError
from pimm.utils.fs import RemotePath, cache, file_stamp, remote, write_atomically
from pimm.utils.fs.lease import Lease

logger = logging.getLogger("pimm")

# The names of the files that jobs have uploaded. Nothing else at the URL is downloaded, or ever deleted.
LISTING = ".files.json"
# The indexes of remote data, so that the next machine need not read all of it to build them.
INDEXES = ".indexes.v1.zip"
_LISTING_VERSION = 1
_SECONDS = 30
_MOST_SHARE = 0.05  # Of the time, for uploading logs that have grown long.


def local_files(folder: Path) -> list[str]:
    """Without hidden files, which are locks or half written, and without links."""
    paths = (Path(place, name) for place, _, names in os.walk(folder) for name in names if not name.startswith("."))
    return [path.relative_to(folder).as_posix() for path in paths if not path.is_symlink()]


def upload_files(folder: Path, url: RemotePath, names: list[str]) -> None:
    def upload(name: str) -> None:
        try:
            remote.upload(folder / name, str(url / name))
        except StorageError:
            if (folder / name).exists():  # Otherwise it was removed meanwhile.
                raise

    list(remote.concurrently(upload, names))


def fetch_indexes(url: RemotePath) -> None:
    """Put the indexes that the run's earlier jobs used into this machine's cache."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO((url / INDEXES).read_bytes())) as archive:
        for name in filter(cache.CARRIED_NAME.fullmatch, archive.namelist()):
            write_atomically(cache.cache_dir(name), archive.read(name), replace=False)


class Mirror:
    """Rank 0's. It takes the lease on `url`, and holds it until `release`."""

    def __init__(self, folder: Path, url: RemotePath) -> None:
        self.folder = folder
        self.url = url
        self.lease = Lease(url)
        self._uploaded: dict[str, object] = {}  # Each file's local stamp, when it was last alike in both places.
        self._listed: set[str] = set()
        self._indexes: set[Path] = set()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def download(self, usual: list[str]) -> None:
        """Fetch what earlier jobs uploaded, and the files whose names match the `usual` patterns."""
        with suppress(FileNotFoundError, ValueError, KeyError):
            self._listed = set(json.loads((self.url / LISTING).read_bytes())["files"])
        present = [Path(path.name) for path in self.url.iterdir()]
        names = self._listed | {path.name for path in present if any(map(path.match, usual))}

        def download(name: str) -> None:
            if not os.path.isabs(name) and ".." not in Path(name).parts:
                with suppress(FileNotFoundError):  # Its job was killed before it had uploaded it.
                    remote.download(str(self.url / name), self.folder / name)
                    self._uploaded[name] = file_stamp(self.folder / name)

        list(remote.concurrently(download, names))

    def start(self) -> None:
        self._thread = threading.Thread(target=self._keep_up, name="pimm-mirror", daemon=True)
        self._thread.start()

    def _keep_up(self) -> None:
        pause = 0.0
        is_failing = False
        while not self._stopped.wait(pause) and self.lease.loss is None:
            start = time.monotonic()
            try:
                self.sync()
                pause = max(_SECONDS, (time.monotonic() - start) / _MOST_SHARE)
                is_failing = False
            except StorageError as error:
                if not is_failing and self.lease.loss is None:
                    logger.warning(f"The logs are not being uploaded, and training goes on: {error}")
                pause = _SECONDS
                is_failing = True

    def sync(self) -> None:
        """Upload what has changed and delete what has gone. When it returns, the lease was this job's a moment ago."""
        with self._lock:
            self.lease.confirm()
            stamps: dict[str, object] = {name: file_stamp(self.folder / name) for name in local_files(self.folder)}
            self._list(self._listed | stamps.keys())
            upload_files(self.folder, self.url, [name for name in stamps if stamps[name] != self._uploaded.get(name)])
            list(remote.concurrently(remote.delete, [str(self.url / name) for name in self._uploaded.keys() - stamps]))
            self._uploaded = stamps
            self._list(set(stamps))
            self._upload_indexes()
            self.lease.confirm()

    def _list(self, names: set[str]) -> None:
        if names != self._listed:
            listing = {"format_version": _LISTING_VERSION, "files": sorted(names)}
            remote.write(str(self.url / LISTING), json.dumps(listing).encode())
            self._listed = names

    def _upload_indexes(self) -> None:
        if (paths := cache.carried()) != self._indexes:
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for path in paths:
                    with suppress(FileNotFoundError):
                        archive.writestr(f"{path.parent.name}/{path.name}", path.read_bytes())
            remote.write(str(self.url / INDEXES), packed.getvalue())
            self._indexes = paths

    def check(self) -> None:
        if self.lease.loss is not None:
            raise self.lease.loss

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def release(self) -> None:
        self.stop()
        self.lease.release()
