"""The folder for what can be computed again: $PIMM_CACHE, else ~/.cache/pimm."""

import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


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


def write_atomically(path: Path, data: bytes, replace: bool = True) -> None:
    """Readers see the whole file or none of it, also when several processes write it at once.

    Without `replace`, a file that is already there stays untouched, for those who have begun to read it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        partial.write_bytes(data)
        if not replace:
            with suppress(OSError):  # The file exists, or this file system has no links.
                os.link(partial, path)
        if replace or not path.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
