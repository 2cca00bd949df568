"""Finds a source's files, and keeps in the cache a seekable copy of those that cannot be sought as they are."""

import bz2
import glob
import gzip
import hashlib
import logging
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from pimm.datasets.sources.decoding import IMAGE_EXTENSIONS
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import (
    RemotePath,
    absolute,
    as_path,
    file_stamp,
    is_url,
    open_file,
    remote,
    replacing,
    write_atomically,
)
from pimm.utils.fs.cache import cache_dir, carry

logger = logging.getLogger("pimm")

#: A file, a folder, a brace or glob pattern, or a list of those.
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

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


def find_files(patterns: Paths, extensions: tuple[str, ...], argument: str) -> list[str]:
    """Absolute paths or URLs, in the order given. A folder stands for the files in it that have one of `extensions`."""
    entries: Iterable[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike) or str(entry).startswith("pipe:"):
            raise ConfigError(f"{argument}={entry!r} must be a local path or a URL, such as s3://bucket/data.")
        pattern = os.path.expanduser(entry)
        names = [pattern] if os.path.exists(pattern) else expand_braces(pattern)
        search = partial(_search, extensions=extensions, argument=argument)
        results = remote.concurrently(search, names) if is_url(pattern) else map(search, names)
        for name, found in zip(names, results, strict=True):
            if not found:
                kinds = " or ".join(kind for kind in extensions if kind.count(".") == 1 and kind != ".tgz")
                raise ConfigError(f"{argument}: found no {kinds} file at {absolute(name)}.")
            paths += map(absolute, found)
    if not paths:
        raise ConfigError(f"{argument}={patterns!r} names no file.")
    return paths


def _search(name: str, extensions: tuple[str, ...], argument: str) -> list[str]:
    path = as_path(name)
    if not isinstance(path, RemotePath):
        if not os.path.isdir(name):
            return _matching(name)
        is_folder = {child: os.path.isdir(os.path.join(name, child)) for child in os.listdir(name)}
        return _in_folder(name, is_folder, extensions, argument)
    entry = path.entry()
    if entry is None:
        return _matching_remote(path.url)
    if not entry.is_folder:
        return [path.url]
    is_folder = {RemotePath(child.url).name: child.is_folder for child in path.entries()}
    return _in_folder(path.url, is_folder, extensions, argument)


def _matching_remote(pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    if not (parts := re.fullmatch(r"(.+?://[^/]*(?:/[^/*?[]*)*)/(.*[*?[].*)", pattern)):
        return []
    root, rest = parts.groups()
    matches = re.compile(glob_translate(rest)).match
    files = RemotePath(root).entries(recursive="/" in rest or "**" in rest)
    return [file.url for file in files if not file.is_folder and matches(file.url.removeprefix(f"{root}/"))]


def _matching(pattern: str) -> list[str]:
    """The part of a pattern that exists is taken as it stands, whatever brackets it has."""
    path = Path(pattern)
    root = next((folder for folder in (path, *path.parents) if os.path.exists(folder)), Path())
    if root == path:
        return [pattern]
    return sorted(glob.glob(os.path.join(glob.escape(str(root)), path.relative_to(root)), recursive=True))


def _in_folder(folder: str, is_folder: dict[str, bool], extensions: tuple[str, ...], argument: str) -> list[str]:
    names = sorted(name for name in is_folder if not name.startswith("."))
    taken = [name for name in names if name.lower().endswith(extensions) and not is_folder[name]]
    expected = {*taken, *(f"{name}.idx" for name in taken)}
    if twins := [name for name in taken if os.path.splitext(name)[0] in expected]:
        # Whoever unpacks a file beside itself does not mean to train on it twice.
        taken = [name for name in taken if name not in twins]
        expected -= set(twins)
    if others := [name for name in names if name not in expected]:
        _report_unread(folder, others, argument)
    return [os.path.join(folder, name) for name in taken]


def _report_unread(folder: str, names: list[str], argument: str) -> None:
    """Images and subfolders are usual beside samples. Any other file gets a warning, and is named first."""
    files = [name for name in names if "." in name and name.lower().rpartition(".")[2] not in IMAGE_EXTENSIONS]
    shown = some(list(dict.fromkeys([*files, *names])), limit=10)
    level = logging.WARNING if files else logging.INFO
    logger.log(level, f"{argument}: of {folder}, these are not read as samples: {shown}.")


def cached_copy(path: str, kind: str, write: Callable[[BinaryIO], object]) -> str:
    """The file that `write` makes of `path`. It is made once, and again when `path` changes or the copy is damaged."""
    copy = cache_dir("copies", f"{version_digest(path)}.v{_COPY_VERSION}.{kind}")
    size_file = copy.with_name(f"{copy.name}.size")
    if _is_whole(copy, size_file):
        return str(copy)
    try:
        with replacing(copy) as scratch, open(scratch, "wb") as file:
            write(file)
        write_atomically(size_file, str(copy.stat().st_size).encode())
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        remedy = " Set PIMM_CACHE to a folder with room." if getattr(error, "errno", None) else ""
        raise ConfigError(f"cannot unpack {path} into {copy.parent}: {error}.{remedy}") from error
    return str(copy)


def _is_whole(copy: Path, size_file: Path) -> bool:
    try:
        return size_file.read_bytes() == str(copy.stat().st_size).encode()
    except OSError:
        return False


def version_digest(path: str) -> str:
    """A name for what is cached of the file as it is now."""
    return hashlib.blake2b(ascii((path, file_stamp(path))).encode(), digest_size=16).hexdigest()


def remote_index(url: str, kind: str) -> Path:
    """Where the index of this version of a remote file is cached. A run at a URL takes it along."""
    path = cache_dir("indexes", f"{version_digest(url)}.{kind}")
    carry(path)
    return path


def unpacked(path: str) -> str:
    """`path` itself or, if it is compressed with gzip, bzip2 or xz, its unpacked copy."""
    with open_file(path) as file:
        start = file.read(262)
    if start[257:] == b"ustar":  # A plain tar, whose first name may begin with anything.
        return path
    if kind := next((name for magic, name in _NOT_READ.items() if start.startswith(magic)), None):
        raise ConfigError(f"{path} is compressed with {kind}. Unpack it, or compress it with gzip, bzip2 or xz.")
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
    if opener is None:
        return path

    def write(copy: BinaryIO) -> None:
        with open_file(path) as packed, opener(packed, "rb") as source:
            shutil.copyfileobj(source, copy, 2**20)

    return cached_copy(path, "unpacked", write)
