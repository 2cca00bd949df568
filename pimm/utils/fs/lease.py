"""Keeps a second live job out of a folder in object storage, which has no locks.

A job holds the folder while the highest-numbered file in `.lease/` is its own, and rewrites that file every few
seconds. A file that has gone $PIMM_LEASE_SECONDS without that is a dead job's. The next job then creates the next
number, which only one of two rivals can do. A job that was merely cut off finds that file, and writes nothing more.
"""

import json
import logging
import math
import os
import platform
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from pimm.utils.errors import ConfigError, StorageError
from pimm.utils.fs import RemotePath, remote

logger = logging.getLogger("pimm")

FOLDER = ".lease"
_VERSION = 1
_DEFAULT_SECONDS = 30
_RENEWALS = 6  # Within the time for which a lease holds.


def _duration() -> float:
    text = os.environ.get("PIMM_LEASE_SECONDS") or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ConfigError(f"PIMM_LEASE_SECONDS={text!r} must be a number above 0.")


def _numbers(folder: RemotePath) -> list[int]:
    return sorted(int(path.name) for path in (folder / FOLDER).iterdir() if path.name.isdecimal())


def _latest(folder: RemotePath) -> tuple[int, dict[str, Any]]:
    """The highest number, or 0, and what its file says, or nothing."""
    number = max(_numbers(folder), default=0)
    with suppress(FileNotFoundError, ValueError):
        return number, json.loads((folder / FOLDER / str(number)).read_bytes()) if number else {}
    return number, {}


def _seconds_left(holder: dict[str, Any]) -> float:
    return min(holder["seconds"], holder["renewed"] + holder["seconds"] - time.time()) if holder else 0


def is_held(folder: RemotePath) -> bool:
    """Whether a job has sent a heartbeat lately."""
    return _seconds_left(_latest(folder)[1]) > 0


class Lease:
    """Takes the folder, or raises `ConfigError`. `loss` is set once another job is found to have taken it over."""

    def __init__(self, folder: RemotePath) -> None:
        self.folder = folder
        self._seconds = _duration()
        self._token = secrets.token_hex(8)
        self.loss: StorageError | None = None
        self._url = str(folder / FOLDER / str(self._await_vacancy() + 1))
        try:
            self._write(replace=False)
        except StorageError:
            if not remote.stat(self._url):  # Otherwise a rival was quicker, or a first attempt got through unanswered.
                raise
        if (holder := _latest(folder)[1]).get("token") != self._token:
            raise self._refusal(holder)
        for number in _numbers(folder)[:-1]:
            remote.delete(str(folder / FOLDER / str(number)))
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="pimm-lease", daemon=True)
        self._thread.start()

    def _await_vacancy(self) -> int:
        number, holder = _latest(self.folder)
        deadline = time.monotonic() + (left := _seconds_left(holder))
        if left > 0:
            logger.info(f"Waiting up to {math.ceil(left)} s to see whether the last job in {self.folder} is alive.")
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, holder["seconds"] / _RENEWALS / 4))
            number, current = _latest(self.folder)
            if not current:
                break
            if current != holder:
                raise self._refusal(current)
        return number

    def _refusal(self, holder: dict[str, Any]) -> ConfigError:
        return ConfigError(
            f"save_path={str(self.folder)!r} is in use by a job that is still running ({holder.get('job', '?')}). "
            "Stop it, or name another folder."
        )

    def _write(self, replace: bool = True) -> None:
        content = {"format_version": _VERSION, "token": self._token, "job": f"pid {os.getpid()} on {platform.node()}"}
        times = {"renewed": time.time(), "seconds": self._seconds}
        remote.write(self._url, json.dumps(content | times).encode(), replace)

    def confirm(self) -> None:
        """Ask the storage whether the folder is still this job's, and raise `StorageError` if not."""
        if self.loss is None and (holder := _latest(self.folder)[1]).get("token") != self._token:
            taker = f"Another job ({holder['job']}) has taken over" if holder else "Something has removed the lease on"
            self.loss = StorageError(f"{taker} {self.folder}, so this job writes nothing more there.")
        if self.loss is not None:
            raise self.loss

    def _renew(self) -> None:
        while self.loss is None and not self._released.wait(self._seconds / _RENEWALS):
            with suppress(StorageError):  # An outage shows when the job next has something to upload.
                self.confirm()
                self._write()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(StorageError):  # Then it runs out by itself.
            self.confirm()
            remote.delete(self._url)
