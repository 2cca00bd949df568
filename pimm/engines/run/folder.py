"""A run's folder: who may write to it, its `config.py` and `run.json`, and what becomes of an earlier run in it."""

import hashlib
import json
import logging
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

import pimm
from pimm.checkpoint.remote_store import RemoteStore
from pimm.checkpoint.saver import BackgroundSaver, Saver
from pimm.checkpoint.store import CheckpointStore, is_sealed
from pimm.config.dump import dump_config
from pimm.engines.run import lock as run_lock
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, as_path, free_name, remove, write_atomically
from pimm.utils.redaction import redact_command
from pimm.utils.watchdog import OperationWatchdog
from pimm.writers import console, jsonl, tensorboard

logger = logging.getLogger("pimm")

RECORD = "run.json"
RECORD_VERSION = 2
PREVIOUS = "previous"
LOGS = (jsonl.FILE, console.FILE, tensorboard.OWN_PATTERN)
_RESULTS = (tensorboard.PATTERN, "samples", "result", "wandb", "model/superseded")
_SHARING_SECONDS = 10  # How long a network file system may take to show a new file on another machine.


def read_record(folder: AnyPath) -> dict[str, Any]:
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


def run_config(checkpoint: AnyPath) -> AnyPath | None:
    """The config of the run in whose folder `checkpoint` lies."""
    config = checkpoint.absolute().parent.parent / "config.py"
    return config if checkpoint.absolute().parent.name == "model" and config.is_file() else None


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _git_commit(folder: Path) -> str | None:
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() if result.returncode == 0 else None


class RunDir:
    """Nothing is made until `open`. `earlier` is the record of the run that this job continues."""

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg
        self.path: Path | None = None if cfg.save_path is None else Path(cfg.save_path).expanduser()
        self.earlier: dict[str, Any] = {}
        self.record: dict[str, Any] = {}
        self._lock: run_lock.RunLock | None = None
        self._held_run = False

    @property
    def location(self) -> str:
        """The folder as the user knows it."""
        return str(self.path or "exp")

    @property
    def local_store(self) -> CheckpointStore:
        return CheckpointStore(Path(self.path or "") / "model")

    @property
    def store(self) -> CheckpointStore | RemoteStore:
        return self.local_store

    def build_saver(self, watchdog: OperationWatchdog, sharded: bool) -> Saver:
        """All ranks call this together."""
        return BackgroundSaver(self.local_store, watchdog, sharded)

    def claim(self) -> None:
        """Make sure that this job may use the folder. All ranks call this together, and only rank 0 the rest."""
        self.earlier = comm.on_main(self._claim)
        self.record = dict(self.earlier)
        if comm.get_world_size() > 1:
            _check_shared(self.path or Path("exp"))

    def _claim(self) -> dict[str, Any]:
        path, cfg = self.path, self.cfg
        if path is None or not path.exists():
            return {}
        if not path.is_dir():
            raise ConfigError(f"save_path={self.location!r} is a file. Name a folder.")
        if not self._holds_run(path):
            if (path / "config.py").exists():
                raise ConfigError(
                    f"save_path={self.location!r} has a config.py that a run would replace. Name another folder."
                )
            return {}
        self._held_run = True
        if (path / RECORD).exists():
            with suppress(PermissionError):  # `open` reports it, if the job comes to write.
                self._lock = run_lock.RunLock(path)
        if not (cfg.resume or cfg.overwrite):
            raise ConfigError(
                f"save_path={self.location!r} already holds a run. "
                "Continue it with resume=auto, replace it with overwrite=True, or name another folder."
            )
        weight, models = cfg.weight and as_path(cfg.weight).resolve(), as_path(self.location).resolve() / "model"
        if cfg.overwrite and f"{weight}/".startswith(f"{models}/"):
            raise ConfigError(f"overwrite=True would delete weight={str(cfg.weight)!r}. Name another save_path.")
        return read_record(path) if cfg.resume else {}

    def _holds_run(self, path: Path) -> bool:
        return any((path / name).exists() for name in (RECORD, jsonl.FILE, console.FILE)) or bool(self.store.entries())

    def open(self, cfg_to_write: Any, facts: dict[str, Any], resumed: AnyPath | None, step: int) -> str:
        """Make and lock the folder, clear the way for the steps after `step`, and describe the run. Returns it."""
        try:
            path = self.path = self.path or self._new_path()
            path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or run_lock.RunLock(path)
            config = dump_config(cfg_to_write).encode("utf-8", "backslashreplace")
            self._keep_edited_config(path, config)
            if resumed is None and self._holds_run(path):
                self._clear(path)
            (path / "model").mkdir(exist_ok=True)
            self._describe(facts | {"status": "running", "step": step, "config_digest": _digest(config)})
            write_atomically(path / "config.py", config)
            if resumed is not None and self.store.rewind(resumed) and (path / jsonl.FILE).exists():
                shutil.copyfile(path / jsonl.FILE, free_name(self.local_store.superseded / jsonl.FILE))
        except OSError as error:
            raise ConfigError(f"save_path={self.location!r} cannot be written to: {error}") from None
        return str(path)

    def _keep_edited_config(self, path: Path, new: bytes) -> None:
        old = (path / "config.py").read_bytes() if (path / "config.py").exists() else new
        if old != new and _digest(old) != read_record(path).get("config_digest"):
            kept = free_name(path / PREVIOUS / "config.py")
            kept.write_bytes(old)
            logger.info(f"config.py is written anew. The one that was there is kept as {self._shown(kept)}.")

    def _clear(self, path: Path) -> None:
        """Only `overwrite` removes anything, and only the logs and the checkpoints that pimm itself wrote."""
        if not self._held_run or (not self.cfg.overwrite and self.store.candidates(self.earlier, self.cfg.weight)):
            raise ConfigError(f"Another job started a run in save_path={self.location!r} while this one set up.")
        logs = [entry for pattern in LOGS for entry in path.glob(pattern)]
        if not self.cfg.overwrite:
            logger.warning(f"{self.location} holds a run without a checkpoint, so it starts again from step 0.")
        elif (path / RECORD).exists():
            for entry in [*logs, *filter(is_sealed, self.local_store.entries())]:
                remove(entry)
        initial = self.cfg.weight and as_path(self.cfg.weight).resolve()
        results = [entry for pattern in _RESULTS for entry in path.glob(pattern)]
        left = [own for own in dict.fromkeys([*logs, *results, *self.local_store.entries()]) if own.exists()]
        if left := [entry for entry in left if entry.resolve() != initial]:
            aside = free_name(path / PREVIOUS / time.strftime("%Y%m%d-%H%M%S"))
            for entry in left:
                entry.rename(free_name(aside / entry.relative_to(path)))
            logger.info(f"What the earlier run left is now in {self._shown(aside)}.")

    def _shown(self, path: Path) -> AnyPath:
        return as_path(self.location) / path.relative_to(self.path or "")

    def _new_path(self) -> Path:
        stamped = Path("exp", Path(self.cfg.filename or "run").stem, time.strftime("%Y%m%d-%H%M%S"))
        while True:
            with suppress(FileExistsError):  # Another job was quicker.
                (path := free_name(stamped)).mkdir()
                return path

    def last_lines(self) -> list[str]:
        """What to add to the job's summary."""
        return []

    def finish(self, has_failed: bool) -> None:
        """Called once the logs are closed. All ranks call this together, unless the job has failed."""

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    def _describe(self, facts: dict[str, Any]) -> None:
        self.update(
            format_version=RECORD_VERSION,
            command=redact_command(sys.argv),
            versions={"pimm": pimm.__version__, "torch": torch.__version__, "python": platform.python_version()},
            git_commit=_git_commit(Path.cwd()),
            started=self.record.get("started") or time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            **facts,
        )

    def update(self, **facts: Any) -> None:
        """Write these into `run.json`."""
        self.record.update(facts)
        try:
            text = json.dumps(self.record, indent=2, allow_nan=False) + "\n"
            write_atomically(Path(self.path or "") / RECORD, text.encode())
        except OSError as error:
            logger.warning(f"{RECORD} could not be written: {error}")


def _check_shared(path: Path) -> None:
    """Refuse a folder that some rank cannot see, by a file that rank 0 puts where the folder is or will be."""
    with ExitStack() as stack:
        token = None
        if comm.is_main_process():
            with suppress(OSError):  # That it cannot be written to is reported later.
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".pimm-", dir=nearest_existing(path)))
                token = nearest_existing(path) / Path(file.name).name
        token, deadline = comm.broadcast(token), time.monotonic() + _SHARING_SECONDS
        while token is not None and not token.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        blind = comm.first_of(None if token is None or token.exists() else f"{comm.get_rank()} on {platform.node()}")
    if blind:
        raise ConfigError(
            f"save_path={str(path)!r} is not the same folder on rank {blind} as on rank 0. "
            "Name one on a file system that all ranks share."
        )
