"""Tells the runs that this user trained from other people's.

Training leaves an empty file in the user's home, named after a digest of all the code that the run names. A run that
names the very same code needs no `--trust-code`. A run's folder cannot forge that file.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from pimm.config.config import leaves
from pimm.config.literal import LiteralConfig
from pimm.utils.fs import AnyPath

#: The arguments by which a config lets a loader execute what it reads.
CONSENTS = ("allow_pickle", "trust_code", "trust_remote_code")
_START_SECONDS = 60


def note_as_own(config: LiteralConfig, code: Mapping[str, str]) -> None:
    """Remember that this user ran the code that a stored config names. `code` has the digests of its modules."""
    with suppress(OSError):  # Without a home, the run needs --trust-code like any other.
        marker = _marker(config, code)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def is_own(run: AnyPath, config: LiteralConfig, record: Mapping[str, Any]) -> bool:
    """Whether this user has trained a run that names the same code."""
    if os.path.exists(_marker(config, record.get("code", {}))):
        return True
    return record.get("format_version") in (1, 2) and _was_trained_in_place(run, record)


def _marker(config: LiteralConfig, code: Mapping[str, str]) -> Path:
    values = config.values(resolve=str)
    consents = [key for key, value in leaves(values) if key.rpartition(".")[2] in CONSENTS and value]
    named = [config.import_dirs, values.get("custom_imports"), sorted(config.dotted_paths()), consents]
    digest = hashlib.sha256(ascii([named, sorted(code.items())]).encode()).hexdigest()
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "pimm", "own-runs-v1", digest)


def _was_trained_in_place(run: AnyPath, record: Mapping[str, Any]) -> bool:
    """Runs of formats 1 and 2 left no marker. The lock file of one that was never copied dates from its start.

    No archive can set a file's ctime.
    """
    if not isinstance(run, Path):
        return False
    try:
        lock = (run / ".lock").stat()
        started = datetime.strptime(record["started"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    except (OSError, KeyError, TypeError, ValueError):
        return False
    return lock.st_uid == os.getuid() and abs(lock.st_ctime - started) < _START_SECONDS
