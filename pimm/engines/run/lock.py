"""Keeps a second live job out of a run's folder."""

import errno
import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

FILE = ".lock"
_held: set[int] = set()


def _close_in_child() -> None:
    """A forked process shares the lock, and would keep it after the job had died."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)


class RunLock:
    """The kernel drops it when the process dies, and not when other code opens or closes the file.

    The folder itself is locked, which outlasts the file's removal, and so is the file, which works across NFS clients.
    """

    def __init__(self, folder: Path) -> None:
        self._descriptors = [os.open(folder / FILE, os.O_CREAT | os.O_RDWR, 0o666), os.open(folder, os.O_RDONLY)]
        _held.update(self._descriptors)
        errors = [_try_lock(descriptor) for descriptor in self._descriptors]
        if any(error and error.errno in (errno.EACCES, errno.EAGAIN) for error in errors):
            self.release()
            raise ConfigError(
                f"save_path={str(folder)!r} is in use by a job that is still running. Stop it, or name another folder."
            )
        if all(errors):
            logger.warning(
                f"This file system has no locks ({errors[0]}), so nothing keeps a second job out of {folder}."
            )

    def release(self) -> None:
        for descriptor in _held.intersection(self._descriptors):
            _held.remove(descriptor)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
        self._descriptors = []


def _try_lock(descriptor: int) -> OSError | None:
    for _ in range(3):  # `pimm report` holds it for an instant, to see whether the run is alive.
        try:
            os.lockf(descriptor, os.F_TEST, 0)  # The kind of lock that a job of format 1 holds.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return None
        except OSError as error:
            failure = error
            time.sleep(0.05)
    return failure
