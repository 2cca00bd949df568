"""Finds a source's files, and keeps in the cache a seekable copy of those that cannot be sought as they are."""

import bz2
import glob
import gzip
import hashlib
import logging
import lzma
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from pimm.datasets.packing.fingerprint import file_stamp
from pimm.datasets.sources.decoding import IMAGE_EXTENSIONS
from pimm.utils.cache import cache_dir
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_MAX_NAMES = 10**6
_COPY_VERSION = 1
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_NOT_READ = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip"}


def with_compressions(*extensions: str) -> tuple[str, ...]:
    return tuple(extension + suffix for extension in extensions for suffix in ("", ".gz", ".bz2", ".xz"))


def expand_braces(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        names = list(islice(braceexpand(pattern, escape=False), _MAX_NAMES + 1))
    except ValueError:  # Unbalanced, so the braces are part of the name.
        return [pattern]
    if len(names) > _MAX_NAMES:
        raise ConfigError(f"{pattern!r} stands for more than {_MAX_NAMES} names.")
    return names


def find_files(patterns: Any, extensions: tuple[str, ...], argument: str) -> list[str]:
    """Absolute paths, in the order given. A folder stands for the files in it that have one of `extensions`."""
    entries: Iterable[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike) or "://" in str(entry) or str(entry).startswith("pipe:"):
            raise ConfigError(f"{argument}={entry!r} must be a local path. Mount or download remote data first.")
        pattern = os.path.expanduser(entry)
        for name in [pattern] if os.path.exists(pattern) else expand_braces(pattern):
            found = _in_folder(name, extensions, argument) if os.path.isdir(name) else _matching(name)
            if not found:
                kinds = " or ".join(kind for kind in extensions if kind.count(".") == 1 and kind != ".tgz")
                raise ConfigError(f"{argument}: found no {kinds} file at {os.path.abspath(name)}.")
            paths += map(os.path.abspath, found)
    if not paths:
        raise ConfigError(f"{argument}={patterns!r} names no file.")
    return paths


def _matching(pattern: str) -> list[str]:
    """The part of a pattern that exists is taken as it stands, whatever brackets it has."""
    path = Path(pattern)
    root = next((folder for folder in (path, *path.parents) if os.path.exists(folder)), Path())
    if root == path:
        return [pattern]
    return sorted(glob.glob(os.path.join(glob.escape(str(root)), path.relative_to(root)), recursive=True))


def _in_folder(folder: str, extensions: tuple[str, ...], argument: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    taken = [name for name in names if name.lower().endswith(extensions) and not os.path.isdir(f"{folder}/{name}")]
    expected = {*taken, *(f"{name}.idx" for name in taken)}
    if twins := [name for name in taken if os.path.splitext(name)[0] in expected]:
        # Whoever unpacks a file beside itself does not mean to train on it twice.
        taken = [name for name in taken if name not in twins]
        expected -= set(twins)
    if others := [name for name in names if name not in expected]:
        files = [name for name in others if "." in name and name.lower().rpartition(".")[2] not in IMAGE_EXTENSIONS]
        shown = list(dict.fromkeys([*files, *others]))[:10]
        more = f" and {len(others) - len(shown)} more" if len(others) > len(shown) else ""
        message = f"{argument}: of {folder}, these are not read as samples: {', '.join(shown)}{more}."
        logger.log(logging.WARNING if files else logging.INFO, message)
    return [os.path.join(folder, name) for name in taken]


def cached_copy(path: str, kind: str, write: Callable[[BinaryIO], object]) -> str:
    """The file that `write` makes of `path`. It is made once, and again when `path` changes."""
    digest = hashlib.blake2b(ascii((path, file_stamp(path))).encode(), digest_size=16).hexdigest()
    copy = cache_dir("copies", f"{digest}.v{_COPY_VERSION}.{kind}")
    if not copy.exists():
        partial = copy.with_name(f".{copy.name}.{secrets.token_hex(4)}")
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(partial, "wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(copy)
            finally:
                partial.unlink(missing_ok=True)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            remedy = " Set PIMM_CACHE to a folder with room." if getattr(error, "errno", None) else ""
            raise ConfigError(f"cannot unpack {path} into {copy.parent}: {error}.{remedy}") from error
    return str(copy)


def unpacked(path: str) -> str:
    """`path` itself or, if it is compressed with gzip, bzip2 or xz, its unpacked copy."""
    with open(path, "rb") as file:
        start = file.read(262)
    if start[257:] == b"ustar":  # A plain tar, whose first name may begin with anything.
        return path
    if kind := next((name for magic, name in _NOT_READ.items() if start.startswith(magic)), None):
        raise ConfigError(f"{path} is compressed with {kind}. Unpack it, or compress it with gzip, bzip2 or xz.")
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)

    def write(copy: BinaryIO) -> None:
        with opener(path, "rb") as source:  # type: ignore[misc]
            shutil.copyfileobj(source, copy, 2**20)

    return path if opener is None else cached_copy(path, "unpacked", write)
