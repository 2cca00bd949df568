"""The folder for what can be computed again: $PIMM_CACHE, else ~/.cache/pimm."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from pimm.utils.atomic import write_atomically

__all__ = ["cache_dir", "write_atomically", "written_once"]


def cache_dir(*parts: str) -> Path:
    """A path in the cache. Nothing is created."""
    return Path(os.environ.get("PIMM_CACHE") or "~/.cache/pimm", *parts).expanduser().absolute()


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
