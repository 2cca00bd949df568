"""The folder for what can be computed again: $PIMM_CACHE, else ~/.cache/pimm."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from pimm.utils.fs.atomic import write_atomically

__all__ = ["CARRIED_NAME", "cache_dir", "carried", "carry", "forget_carried", "write_atomically", "written_once"]

#: The places in the cache whose files may travel with a run.
CARRIED_NAME = re.compile(r"(indexes|lengths|references)/\w[\w.]*")
_carried: set[Path] = set()


def cache_dir(*parts: str) -> Path:
    """A path in the cache. Nothing is created."""
    return Path(os.environ.get("PIMM_CACHE") or "~/.cache/pimm", *parts).expanduser().absolute()


def carry(path: Path) -> None:
    """Note a small file in the cache that took a pass over the data. A run at a URL takes it to its next machine."""
    _carried.add(path)


def carried() -> set[Path]:
    return _carried.copy()


def forget_carried() -> None:
    _carried.clear()


def written_once(folder: Path, write: Callable[[Path], None]) -> Path:
    """`folder`, which `write` makes if it is missing. It appears whole or not at all, also when several ranks race."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".writing-") as scratch:
            write(Path(scratch) / folder.name)
            try:
                os.rename(Path(scratch) / folder.name, folder)
            except OSError:
                if not folder.is_dir():
                    raise
    return folder
