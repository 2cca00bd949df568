"""Writes, removes and moves files, so that a kill leaves nothing half done."""

import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, replace: bool = True, durable: bool = True) -> Iterator[Path]:
    """A path to write a file or a folder to, which becomes `path` when the block ends well.

    Several processes may do so at once.
    Without `replace`, a file that is already there stays untouched, for those who have begun to read it.
    A `durable` file is on the disk before it gets its name, so that a loss of power cannot leave it empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield partial
        if durable:
            _sync(partial)
        if not replace:
            with suppress(OSError):  # The file exists, or this file system has no links.
                os.link(partial, path)
        if replace or not path.exists():
            partial.replace(path)
    finally:
        remove(partial)


def _sync(path: Path) -> None:
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    for file in files:
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())


def write_atomically(path: Path, data: bytes | memoryview, replace: bool = True, durable: bool = True) -> None:
    """Readers see the whole file or none of it."""
    with replacing(path, replace, durable) as partial:
        partial.write_bytes(data)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def free_name(path: Path) -> Path:
    """`path` or, if that is taken, the first free one of `name-2.ext`, `name-3.ext` and so on. Its folder is made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))
