"""A run's folder: who may write to it, and its `config.py` and `run.json`."""

import errno
import fcntl
import json
import logging
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import pimm
from pimm.checkpoint.store import CheckpointStore, remove
from pimm.utils.errors import ConfigError
from pimm.utils.redaction import redact_command
from pimm.writers import console, jsonl, tensorboard

logger = logging.getLogger("pimm")

RECORD = "run.json"
RECORD_VERSION = 1
_OUTPUTS = (jsonl.FILE, tensorboard.PATTERN, "samples", "result")
# POSIX locks belong to the process, so they do not keep two trainers in one process apart.
_locked: set[Path] = set()


def read_record(folder: Path) -> dict[str, Any]:
    """The folder's `run.json`, or nothing."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        logger.warning(f"{folder / RECORD} cannot be read, and is ignored: {error}")
        return {}
    if not isinstance(record, dict):
        return {}
    if record.get("format_version", 0) > RECORD_VERSION:
        raise ConfigError(
            f"{folder / RECORD} has format_version {record['format_version']}, "
            f"and this pimm reads up to {RECORD_VERSION}. Upgrade pimm to open it."
        )
    return record


def _write_atomically(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}.tmp")
    scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
    os.replace(scratch, path)


def _git_commit(folder: Path) -> str | None:
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() if result.returncode == 0 else None


class RunFolder:
    """Used by rank 0 alone. Nothing is made until `create`."""

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg
        self.path: Path | None = None if cfg.save_path is None else Path(cfg.save_path).expanduser()
        self.record: dict[str, Any] = {}
        self._lock: tuple[Path, int] | None = None

    def claim(self) -> dict[str, Any]:
        """Make sure that this job may use the folder. Returns the record of the run that it continues."""
        path, cfg = self.path, self.cfg
        if path is None or not path.exists():
            return {}
        if not path.is_dir():
            raise ConfigError(f"save_path={str(path)!r} is a file. Name a folder.")
        if not self._holds_run(path):
            if (path / "config.py").exists():
                raise ConfigError(
                    f"save_path={str(path)!r} has a config.py that a run would replace. Name another folder."
                )
            return {}
        if (path / ".lock").exists():
            self._take_lock(path)
        if not (cfg.resume or cfg.overwrite):
            raise ConfigError(
                f"save_path={str(path)!r} already holds a run. "
                "Continue it with resume=auto, replace it with overwrite=True, or name another folder."
            )
        if cfg.overwrite and cfg.weight and Path(cfg.weight).resolve().is_relative_to(path.resolve() / "model"):
            raise ConfigError(f"overwrite=True would delete weight={str(cfg.weight)!r}. Name another save_path.")
        self.record = read_record(path) if cfg.resume else {}
        return self.record

    @staticmethod
    def _holds_run(path: Path) -> bool:
        has_logs = any((path / name).exists() for name in (RECORD, jsonl.FILE, console.FILE))
        return has_logs or bool(CheckpointStore(path / "model").entries())

    def create(self, afresh: bool) -> str:
        """Make and lock the folder. `afresh` clears what an earlier run left. Returns its path."""
        try:
            path = self.path = self.path or self._new_path()
            path.mkdir(parents=True, exist_ok=True)
            self._take_lock(path)
            if afresh and self._holds_run(path):
                self._clear(path)
            (path / "model").mkdir(exist_ok=True)
        except OSError as error:
            raise ConfigError(f"save_path={str(self.path or 'exp')!r} cannot be written to: {error}") from None
        return str(path)

    def _clear(self, path: Path) -> None:
        if self.cfg.overwrite:
            stale = [*CheckpointStore(path / "model").entries(), path / console.FILE, *path.glob("wandb")]
        elif self.cfg.resume and not CheckpointStore(path / "model").candidates():
            logger.warning(f"{path} holds a run without a checkpoint, so it starts again from step 0.")
            stale = []
        else:
            raise ConfigError(f"Another job started a run in save_path={str(path)!r} while this one was setting up.")
        for entry in [*stale, *(entry for pattern in _OUTPUTS for entry in path.glob(pattern))]:
            remove(entry)

    def _new_path(self) -> Path:
        name = Path(self.cfg.filename or "run").stem
        stamp, number = time.strftime("%Y%m%d-%H%M%S"), 1
        while True:
            path = Path("exp", name, stamp if number == 1 else f"{stamp}-{number}")
            try:
                path.mkdir(parents=True)
                return path
            except FileExistsError:
                number += 1

    def _take_lock(self, path: Path) -> None:
        """The kernel drops the lock when the process dies, and loader workers do not inherit it."""
        if self._lock is not None:
            return
        busy = ConfigError(
            f"save_path={str(path)!r} is in use by a job that is still running. Stop it, or name another folder."
        )
        if path.resolve() in _locked:
            raise busy
        descriptor = os.open(path / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                raise busy from None
            logger.warning(f"This file system has no locks ({error}), so nothing keeps a second job out of {path}.")
        self._lock = (path.resolve(), descriptor)
        _locked.add(path.resolve())

    def release(self) -> None:
        if self._lock is not None:
            _locked.discard(self._lock[0])
            os.close(self._lock[1])
            self._lock = None

    def describe(self, config_text: str, **facts: Any) -> None:
        """Write `run.json` and `config.py` at the start of a job."""
        versions = {"pimm": pimm.__version__, "torch": torch.__version__, "python": platform.python_version()}
        self.update(
            format_version=RECORD_VERSION,
            command=redact_command(sys.argv),
            versions=versions,
            git_commit=_git_commit(Path.cwd()),
            started=self.record.get("started") or time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            **facts,
        )
        if self.path is not None:
            _write_atomically(self.path / "config.py", config_text)

    def update(self, **facts: Any) -> None:
        self.record.update(facts)
        if self.path is not None:
            try:
                _write_atomically(self.path / RECORD, json.dumps(self.record, indent=2, allow_nan=False) + "\n")
            except OSError as error:
                logger.warning(f"{RECORD} could not be written: {error}")
