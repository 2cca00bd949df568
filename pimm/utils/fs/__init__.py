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
from typing import Any, BinaryIO, NamedTuple

from pimm.utils.errors import ConfigError
from pimm.utils.fs import remote
from pimm.utils.fs.atomic import free_name, remove, replacing, write_atomically
from pimm.utils.fs.blocks import BLOCK_BYTES, RemoteFile
from pimm.utils.fs.remote import is_url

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
    "has_remote_files",
    "is_cached",
    "is_url",
    "join",
    "known_file",
    "prefetch_file",
    "list_files",
    "local_output",
    "open_file",
    "remote_file",
    "remove",
    "replacing",
    "was_seen",
    "write_atomically",
    "write_file",
]

_MOST_BYTES_A_READ = 8 * BLOCK_BYTES
_seen: dict[str, remote.Entry] = {}


@dataclass(frozen=True, order=True)
class RemotePath:
    """A URL with the reading methods of `Path`. It is no `os.PathLike`, so it cannot be mistaken for a local path."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str | os.PathLike[str]) -> "RemotePath":
        scheme, _, host, *parts = self.url.split("/")
        path = posixpath.normpath("/" + "/".join([*parts, os.fspath(name)]).lstrip("/"))
        return RemotePath(f"{scheme}//{host}{path}".rstrip("/"))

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
    if isinstance(parsed := as_path(path), RemotePath):
        raise ConfigError(f"The output {parsed.url!r} must be a local path. Copy it to the storage afterwards.")
    return parsed


def absolute(path: PathLike) -> str:
    parsed = as_path(path)
    return parsed.url if isinstance(parsed, RemotePath) else os.path.abspath(parsed)


def join(folder: PathLike, name: str) -> AnyPath:
    """`name` within `folder`, unless it is a URL or an absolute path."""
    return as_path(name) if is_url(name) or os.path.isabs(name) else as_path(folder) / name


def has_remote_files() -> bool:
    """Whether this process has met any."""
    return bool(_seen)


def was_seen(url: str) -> bool:
    """Whether this process has listed it or looked it up."""
    return url.rstrip("/") in _seen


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


def known_file(url: str) -> RemoteFile | None:
    """`remote_file`, if that needs no request."""
    return remote_file(url) if url in _seen and not _seen[url].is_folder else None


def is_cached(span: Span) -> bool:
    return (file := known_file(span.url)) is not None and all(map(file.touch, file.blocks(span.start, span.stop)))


def prefetch_file(url: str) -> None:
    """Look a file up and fetch its first blocks, in the background."""
    remote.in_background(lambda: (file := remote_file(url)).fetch(file.blocks(0, _MOST_BYTES_A_READ)))


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self.file = file
        self.name = file.entry.url
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.file.read(self._position, min(len(target), _MOST_BYTES_A_READ))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_MOST_BYTES_A_READ), b""))


def open_file(path: PathLike) -> BinaryIO:
    """A seekable binary file. A remote one is read by ranges, through the cache on disk."""
    if isinstance(path, RemotePath) or is_url(path):
        return io.BufferedReader(_Stream(remote_file(str(path))), 2**16)
    return open(path, "rb")


def write_file(path: PathLike, data: bytes) -> None:
    """Readers see the whole file or none of it."""
    if isinstance(parsed := as_path(path), RemotePath):
        remote.write(parsed.url, data)
    else:
        write_atomically(parsed, data)


def list_files(folder: PathLike, recursive: bool = False) -> list[str]:
    """The sorted, absolute paths or URLs of the files in a folder. A missing folder has none.

    Links to folders are followed. A folder that cannot be read is an error.
    """
    path = as_path(absolute(folder))
    if isinstance(path, RemotePath):
        return [entry.url for entry in path.entries(recursive) if not entry.is_folder]
    if not path.is_dir():
        return []
    return sorted(_local_files(str(path), recursive, frozenset()))


def _local_files(folder: str, recursive: bool, above: frozenset[str]) -> Iterator[str]:
    """`above` holds the real paths of the folders that lead here. A link back to one of them adds nothing."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise ConfigError(f"The folder {folder} cannot be listed: {error.strerror}.") from None
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif recursive:
            yield from _local_files(entry.path, recursive, above | {real})


def file_stamp(path: PathLike) -> tuple[int, int | str] | None:
    """The size, and the time of the last change or a remote file's version. None if there is no such file.

    The time is the ctime, since an archive or a copy may give a changed file its old mtime.
    """
    if isinstance(path, RemotePath) or is_url(path):
        entry = _known(str(path))
        return None if entry is None else (entry.size, entry.version)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_ctime_ns


def file_size(path: PathLike) -> int:
    return remote_file(str(path)).size if isinstance(path, RemotePath) or is_url(path) else os.path.getsize(path)
