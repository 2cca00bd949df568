"""Finds a source's files, and keeps in the cache a seekable copy of those that cannot be sought as they are."""

import bz2
import glob
import gzip
import hashlib
import logging
import lzma
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from pimm.datasets.sources.decoding import IMAGE_EXTENSIONS
from pimm.utils.errors import ConfigError
from pimm.utils.fs import RemotePath, absolute, as_path, file_stamp, is_url, open_file, remote
from pimm.utils.fs.cache import cache_dir, carry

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
    """Absolute paths or URLs, in the order given. A folder stands for the files in it that have one of `extensions`."""
    entries: Iterable[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike) or str(entry).startswith("pipe:"):
            raise ConfigError(f"{argument}={entry!r} must be a local path or a URL, such as s3://bucket/data.")
        pattern = os.path.expanduser(entry)
        names = [pattern] if os.path.exists(pattern) else expand_braces(pattern)
        search = partial(_search, extensions=extensions, argument=argument)
        for name, found in zip(names, (remote.concurrently if is_url(pattern) else map)(search, names), strict=True):
            if not found:
                kinds = " or ".join(kind for kind in extensions if kind.count(".") == 1 and kind != ".tgz")
                raise ConfigError(f"{argument}: found no {kinds} file at {absolute(name)}.")
            paths += map(absolute, found)
    if not paths:
        raise ConfigError(f"{argument}={patterns!r} names no file.")
    return paths


def _search(name: str, extensions: tuple[str, ...], argument: str) -> list[str]:
    if not isinstance(path := as_path(name), RemotePath):
        if not os.path.isdir(name):
            return _matching(name)
        return _in_folder(name, {own: os.path.isdir(f"{name}/{own}") for own in os.listdir(name)}, extensions, argument)
    if (entry := path.entry()) is None:
        return _matching_remote(path.url)
    if not entry.is_folder:
        return [path.url]
    is_folder = {RemotePath(own.url).name: own.is_folder for own in path.entries()}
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
        scratch = copy.with_name(f".{copy.name}.{secrets.token_hex(4)}")
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(scratch, "wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                scratch.replace(copy)
            finally:
                scratch.unlink(missing_ok=True)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            remedy = " Set PIMM_CACHE to a folder with room." if getattr(error, "errno", None) else ""
            raise ConfigError(f"cannot unpack {path} into {copy.parent}: {error}.{remedy}") from error
    return str(copy)


def remote_index(url: str, kind: str) -> Path:
    """Where the index of this version of a remote file is cached. A run at a URL takes it along."""
    digest = hashlib.blake2b(ascii((url, file_stamp(url))).encode(), digest_size=16).hexdigest()
    carry(path := cache_dir("indexes", f"{digest}.{kind}"))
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

    def write(copy: BinaryIO) -> None:
        with open_file(path) as packed, opener(packed, "rb") as source:  # type: ignore[misc]
            shutil.copyfileobj(source, copy, 2**20)

    return path if opener is None else cached_copy(path, "unpacked", write)
