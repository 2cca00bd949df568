"""Files, local or at a URL such as `s3://bucket/key`.

A remote file is read in the version that this process last listed or looked up. A failure of the storage raises
`StorageError`, which is no `OSError`, so that nobody takes it for a damaged file.
"""

import errno
import io
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from pimm.utils import remote
from pimm.utils.atomic import free_name, remove, replacing, write_atomically
from pimm.utils.blocks import RemoteFile, RemoteStream
from pimm.utils.errors import ConfigError
from pimm.utils.remote import is_url

__all__ = [
    "AnyPath",
    "PathLike",
    "RemotePath",
    "Span",
    "absolute",
    "as_path",
    "file_size",
    "file_stamp",
    "free_name",
    "is_url",
    "list_files",
    "local_output",
    "open_file",
    "remote_file",
    "remove",
    "replacing",
    "write_atomically",
]

_seen: dict[str, remote.Entry] = {}


@dataclass(frozen=True, order=True)
class RemotePath:
    """A URL with the reading methods of `Path`. It is no `os.PathLike`, so it cannot be mistaken for a local path."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str | os.PathLike[str]) -> "RemotePath":
        if is_url(name):
            return RemotePath(str(name).rstrip("/"))
        scheme, _, path = self.url.partition("://")
        return RemotePath(f"{scheme}://{posixpath.normpath(f'{path}/{os.fspath(name)}')}")

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.url.rpartition("/")[0]) if self.url.count("/") > 2 else self

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def resolve(self) -> "RemotePath":
        return self

    absolute = resolve

    def entry(self) -> remote.Entry | None:
        """Asks the storage."""
        if (entry := remote.stat(self.url)) is None:
            _seen.pop(self.url, None)
        else:
            _seen[self.url] = entry
        return entry

    def entries(self, recursive: bool = False) -> list[remote.Entry]:
        found = remote.entries(self.url, recursive)
        _seen.update((entry.url, entry) for entry in found)
        return found

    def exists(self) -> bool:
        return self.entry() is not None

    def is_file(self) -> bool:
        return (entry := self.entry()) is not None and not entry.is_folder

    def is_dir(self) -> bool:
        return (entry := self.entry()) is not None and entry.is_folder

    def iterdir(self) -> Iterator["RemotePath"]:
        return (RemotePath(entry.url) for entry in self.entries())

    def read_bytes(self) -> bytes:
        """The file as it is now, past the cache."""
        return remote.read(self.url)


AnyPath = Path | RemotePath
PathLike = str | os.PathLike[str] | RemotePath


class Span(NamedTuple):
    """Bytes of a remote file. The default is all of them."""

    url: str
    start: int = 0
    stop: int = 2**62


def as_path(path: PathLike) -> AnyPath:
    """A `Path` with `~` expanded or, for a URL, a `RemotePath`."""
    if isinstance(path, RemotePath) or is_url(path):
        return RemotePath(str(path).rstrip("/"))
    return Path(path).expanduser()


def local_output(path: PathLike) -> Path:
    """A path that a command is to write to. As a `Path`, a URL would become a local folder named `s3:`."""
    if isinstance(own := as_path(path), RemotePath):
        raise ConfigError(f"The output {own.url!r} must be a local path. Copy it to the storage afterwards.")
    return own


def absolute(path: PathLike) -> str:
    own = as_path(path)
    return own.url if isinstance(own, RemotePath) else os.path.abspath(own)


def _known(url: str) -> remote.Entry | None:
    return _seen.get(url) or RemotePath(url).entry()


@lru_cache(maxsize=2**14)
def _remote_file(entry: remote.Entry, cache: str | None) -> RemoteFile:
    return RemoteFile(entry)


def remote_file(url: str) -> RemoteFile:
    """The file, to be read by offset."""
    if (entry := _known(url)) is None or entry.is_folder:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    return _remote_file(entry, os.environ.get("PIMM_CACHE"))


def open_file(path: PathLike) -> BinaryIO:
    """A seekable binary file. A remote one is read by ranges, through the cache on disk."""
    if isinstance(path, RemotePath) or is_url(path):
        return io.BufferedReader(RemoteStream(remote_file(str(path))), 2**16)
    return open(path, "rb")


def list_files(folder: PathLike, recursive: bool = False) -> list[str]:
    """The sorted, absolute paths or URLs of the files in a folder. A missing folder has none."""
    own = as_path(absolute(folder))
    if isinstance(own, RemotePath):
        return [entry.url for entry in own.entries(recursive) if not entry.is_folder]
    return sorted(str(path) for path in own.glob("**/*" if recursive else "*") if not path.is_dir())


def file_stamp(path: PathLike) -> tuple[int, int | str] | None:
    """The size, and the time of the last change or a remote file's version. None if there is no such file."""
    if isinstance(path, RemotePath) or is_url(path):
        entry = _known(str(path))
        return None if entry is None else (entry.size, entry.version)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def file_size(path: PathLike) -> int:
    return remote_file(str(path)).size if isinstance(path, RemotePath) or is_url(path) else os.path.getsize(path)
