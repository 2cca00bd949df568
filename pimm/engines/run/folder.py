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
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

import pimm
from pimm.checkpoint.remote_store import RemoteStore
from pimm.checkpoint.saver import BackgroundSaver, Saver
from pimm.checkpoint.store import CheckpointStore, has_checksum
from pimm.config import Config, project_code
from pimm.config.dump import dump_config
from pimm.config.literal import LiteralConfig
from pimm.config.ownership import note_as_own
from pimm.config.run_record import CONFIG, RECORD, RECORD_VERSION, read_record
from pimm.engines.run import lock as run_lock
from pimm.engines.run import splits
from pimm.engines.run.data_digest import LISTING, DataDigest
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, as_path, free_name, remove, write_atomically
from pimm.utils.redaction import redact, redact_command
from pimm.utils.watchdog import OperationWatchdog
from pimm.writers import console, jsonl, tensorboard

logger = logging.getLogger("pimm")

PREVIOUS = "previous"
LOGS = (jsonl.FILE, console.FILE, tensorboard.OWN_PATTERN)
_RESULTS = (tensorboard.PATTERN, "samples", "result", "wandb", "model/superseded")
_SHARING_SECONDS = 10  # How long a network file system may take to show a new file on another machine.


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [entry for pattern in patterns for entry in folder.glob(pattern)]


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

    def __init__(self, cfg: Config) -> None:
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
        path = self.path
        if path is None or not path.exists():
            return {}
        if not path.is_dir():
            raise ConfigError(f"save_path={self.location!r} is a file. Name a folder.")
        if not self._holds_run(path):
            self._check_is_free(path)
            return {}
        self._held_run = True
        if (path / RECORD).exists():
            with suppress(PermissionError):  # `open` reports it, if the job comes to write.
                self._lock = run_lock.RunLock(path)
        if self.cfg.resume:
            return read_record(path)
        self._check_may_overwrite()
        return {}

    def _check_is_free(self, path: Path) -> None:
        for name in (CONFIG, project_code.FOLDER, LISTING):
            if (path / name).exists():
                raise ConfigError(
                    f"save_path={self.location!r} has a {name} that a run would replace. Name another folder."
                )

    def _check_may_overwrite(self) -> None:
        if not self.cfg.overwrite:
            raise ConfigError(
                f"save_path={self.location!r} already holds a run. "
                "Continue it with resume=auto, replace it with overwrite=True, or name another folder."
            )
        if self.cfg.weight is None:
            return
        weight = as_path(self.cfg.weight).resolve()
        run = as_path(self.location).resolve()
        if weight == run or f"{weight}/".startswith(f"{run / 'model'}/"):
            raise ConfigError(f"overwrite=True would delete weight={str(self.cfg.weight)!r}. Name another save_path.")

    def _holds_run(self, path: Path) -> bool:
        return any((path / name).exists() for name in (RECORD, jsonl.FILE, console.FILE)) or bool(self.store.entries())

    def open(
        self, stored: Config, metadata: Mapping[str, Any], data: DataDigest, resumed: AnyPath | None, step: int
    ) -> str:
        """Make and lock the folder, clear the way for the steps after `step`, and describe the run. Returns it."""
        try:
            path = self.path = self.path or self._new_path()
            path.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or run_lock.RunLock(path)
            config = dump_config(stored).encode("utf-8", "backslashreplace")
            self._keep_edited_config(path, config)
            if resumed is None and self._holds_run(path):
                self._clear(path)
            (path / "model").mkdir(exist_ok=True)
            code = project_code.imported_files(stored._import_dirs)
            digests = project_code.digests_of(code)
            self._keep_foreign_code(path, code)
            entries = {"status": "running", "step": step, "config_digest": _digest(config), "code": digests}
            self._describe({**metadata, **entries})
            write_atomically(path / CONFIG, config)
            project_code.write_copy(path, code)
            note_as_own(LiteralConfig(config, CONFIG), digests)
            if data.files:
                write_atomically(path / LISTING, data.listing())
            if resumed is not None and self.store.rewind(resumed) and (path / jsonl.FILE).exists():
                shutil.copyfile(path / jsonl.FILE, free_name(self.local_store.superseded / jsonl.FILE))
        except OSError as error:
            raise ConfigError(f"save_path={self.location!r} cannot be written to: {error}") from None
        return str(path)

    def _keep_edited_config(self, path: Path, new: bytes) -> None:
        if not (path / CONFIG).exists():
            return
        old = (path / CONFIG).read_bytes()
        if old != new and _digest(old) != read_record(path).get("config_digest"):
            kept = free_name(path / PREVIOUS / CONFIG)
            kept.write_bytes(old)
            logger.info(f"config.py is written anew. The one that was there is kept as {self._shown(kept)}.")

    def _keep_foreign_code(self, path: Path, code: Mapping[str, bytes]) -> None:
        """Move aside each file that the copy of the project would replace, unless an earlier job put it there."""
        copied = read_record(path).get("code", {})
        for name, source in code.items():
            file = path / project_code.FOLDER / name
            if name not in copied and file.is_file() and file.read_bytes() != source:
                file.rename(free_name(path / PREVIOUS / project_code.FOLDER / name))

    def _clear(self, path: Path) -> None:
        """Only `overwrite` removes anything, and only the logs and the checkpoints that pimm itself wrote."""
        overwrites = self.cfg.overwrite
        if not self._held_run or (not overwrites and self.store.candidates(self.earlier, self.cfg.weight)):
            raise ConfigError(f"Another job started a run in save_path={self.location!r} while this one set up.")
        if not overwrites:
            logger.info(f"{self.location} holds a run without a checkpoint, so it starts again from step 0.")
        elif (path / RECORD).exists():
            checkpoints = filter(has_checksum, self.local_store.entries())
            for entry in [*_matching(path, (*LOGS, f"{splits.FOLDER}/rank_*.json")), *checkpoints]:
                remove(entry)
        self._move_aside(path, [*_matching(path, (*LOGS, *_RESULTS)), *self.local_store.entries()])

    def _move_aside(self, path: Path, entries: list[Path]) -> None:
        initial = self.cfg.weight and as_path(self.cfg.weight).resolve()
        entries = [entry for entry in dict.fromkeys(entries) if entry.resolve() != initial]
        if not entries:
            return
        aside = free_name(path / PREVIOUS / time.strftime("%Y%m%d-%H%M%S"))
        for entry in entries:
            entry.rename(free_name(aside / entry.relative_to(path)))
        logger.info(f"What the earlier run left is now in {self._shown(aside)}.")

    def _shown(self, path: Path) -> AnyPath:
        return as_path(self.location) / path.relative_to(self.path or "")

    def _new_path(self) -> Path:
        stamped = Path("exp", Path(self.cfg.filename or "run").stem, time.strftime("%Y%m%d-%H%M%S"))
        while True:
            with suppress(FileExistsError):  # Another job was quicker.
                path = free_name(stamped)
                path.mkdir()
                return path

    def last_lines(self) -> list[str]:
        """What to add to the job's summary."""
        return []

    def finish(self, has_failed: bool) -> None:
        """Called once the logs are closed. All ranks call this together, unless the job has failed."""

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def _describe(self, metadata: Mapping[str, Any]) -> None:
        job = {
            "format_version": RECORD_VERSION,
            "command": redact_command(sys.argv),
            "versions": {"pimm": pimm.__version__, "torch": torch.__version__, "python": platform.python_version()},
            "git_commit": _git_commit(Path.cwd()),
            "started": self.record.get("started") or time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        }
        self.update({**job, **metadata})

    def update(self, entries: Mapping[str, Any]) -> None:
        """Write these into `run.json`."""
        self.record.update(entries)
        try:
            text = redact(json.dumps(self.record, indent=2, allow_nan=False)) + "\n"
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
        token = comm.broadcast(token)
        deadline = time.monotonic() + _SHARING_SECONDS
        while token is not None and not token.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        sees_it = token is None or token.exists()
        blind = comm.first_of(None if sees_it else f"{comm.get_rank()} on {platform.node()}")
    if blind:
        raise ConfigError(
            f"save_path={str(path)!r} is not the same folder on rank {blind} as on rank 0. "
            "Name one on a file system that all ranks share."
        )
