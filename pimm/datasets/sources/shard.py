"""One tar shard with its index, so that any sample is one read away.

The index is Energon's `<shard>.idx` where that exists and fits: n + 1 little-endian uint64 offsets. Otherwise it is
built once and kept in the cache, under the shard's path, size and time, so the data's folder is never written to.
Where the members of a sample lie apart, its offsets are those of the runs of members with one key, and are followed by
`_SCATTERED` and by the sample of each run.
"""

import logging
import os
import resource
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pimm.datasets.sources import tar
from pimm.datasets.sources.decoding import Limits
from pimm.datasets.sources.files import remote_index, unpacked, version_digest
from pimm.utils.errors import ConfigError
from pimm.utils.fs import Span, as_path, file_stamp, is_url, remote_file
from pimm.utils.fs.blocks import RemoteFile
from pimm.utils.fs.cache import cache_dir, write_atomically

logger = logging.getLogger("pimm")

_INDEX_VERSION = 2
_SCATTERED = np.uint64(2**64 - 1)
_HELD_INDEXES = 256
_ONE_READ_BYTES = 2**24


class Shard(NamedTuple):
    """An indexed shard. `offsets` is the index file or, where none could be written, its content."""

    path: str
    stamp: tuple[int, int | str]
    offsets: str | bytes
    samples: int


class _Index:
    """The stretches of the file that hold each sample."""

    def __init__(self, entries: np.ndarray) -> None:
        split = int(np.argmax(entries == _SCATTERED)) or len(entries)
        self.offsets = entries[:split]
        owners = entries[split + 1 :].astype(np.int64)
        self.is_whole = split == len(entries) or len(owners) == split - 1
        self._runs = np.argsort(owners, kind="stable")
        self._firsts = np.concatenate([[0], np.unique(owners, return_counts=True)[1].cumsum()])

    def __len__(self) -> int:
        return len(self._firsts if len(self._runs) else self.offsets) - 1

    def stretches(self, number: int) -> list[list[int]]:
        runs = self._runs[self._firsts[number] : self._firsts[number + 1]] if len(self._runs) else [number]
        return [self.offsets[run : run + 2].tolist() for run in runs]


class _File:
    """A file that is read by offset, so forked workers and threads can share it. It closes when no longer used."""

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (more := os.pread(self.descriptor, size - len(data), offset + len(data))):
            data += more  # One read gives at most 2 GiB.
        return data

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # At exit, `os` may be gone.
        if self.descriptor >= 0:
            close(self.descriptor)


def index_shard(path: str) -> Shard:
    """Find or build the index of the shard at an absolute `path` or a URL."""
    if is_url(path):
        return _index_remote(path)
    stamp = file_stamp(path)
    if stamp is None or not os.path.isfile(path):
        raise ConfigError(f"there is no shard {path}.")
    digest = version_digest(path)
    cached = cache_dir("shards", digest[:2], f"{digest}.v{_INDEX_VERSION}.idx")
    file = _File(unpacked(path))
    for place in (str(cached), f"{path}.idx"):
        if (index := _read_index(place)) is not None and _fits(index, file):
            return Shard(path, stamp, place, len(index))
    return _keep(path, stamp, cached, _build_index(file).tobytes())


def _index_remote(url: str) -> Shard:
    """A cached index is trusted, since it is filed under the shard's version. Energon's is checked once, and cached."""
    if (stamp := file_stamp(url)) is None:
        raise ConfigError(f"there is no shard {url}.")
    cached = remote_index(url, f"v{_INDEX_VERSION}.idx")
    if (index := _read_index(str(cached))) is not None and index.is_whole:
        return Shard(url, stamp, str(cached), len(index))
    if _is_plain_url(url) and unpacked(url) != url:
        raise ConfigError(f"{url} is compressed. Give it a name that says so, such as .tar.gz, or unpack it.")
    file = _open_plain(url)
    with suppress(FileNotFoundError):
        if (index := _read_index(entries := as_path(f"{url}.idx").read_bytes())) is not None and _fits(index, file):
            return _keep(url, stamp, cached, entries)
    return _keep(url, stamp, cached, _build_index(file).tobytes())


def _is_plain_url(path: str) -> bool:
    """Told by the name, which spares every worker a request for the start of every shard."""
    return is_url(path) and path.lower().endswith(".tar")


def _open_plain(path: str) -> _File | RemoteFile:
    plain = path if _is_plain_url(path) else unpacked(path)
    return remote_file(plain) if is_url(plain) else _File(plain)


def _keep(path: str, stamp: tuple[int, int | str], cached: Path, entries: bytes) -> Shard:
    samples = len(_Index(np.frombuffer(entries, dtype="<u8")))
    try:
        write_atomically(cached, entries)
    except OSError as error:
        _warn_once(f"Shard indexes are not cached: {error.strerror}. Set PIMM_CACHE to a folder that can be written.")
        return Shard(path, stamp, entries, samples)
    return Shard(path, stamp, str(cached), samples)


def _build_index(file: _File | RemoteFile) -> np.ndarray:
    offsets, owners = tar.sample_starts(file.read, file.size)
    scattered = [] if owners == list(range(len(owners))) else [int(_SCATTERED), *owners]
    return np.array([*offsets, *scattered], dtype="<u8")


@lru_cache(maxsize=1)
def _warn_once(message: str) -> None:
    logger.warning(message)


def _read_index(index: str | bytes) -> _Index | None:
    try:
        if isinstance(index, str):
            with open(index, "rb") as file:
                index = file.read()
        return _Index(np.frombuffer(index, dtype="<u8")) if index else None
    except (OSError, ValueError):
        return None


def _fits(index: _Index, file: _File | RemoteFile) -> bool:
    """Whether the offsets rise, and end where the shard's samples do. A rewritten shard's index does not."""
    offsets = index.offsets
    end = int(offsets[-1])
    if not index.is_whole or end > file.size or (offsets[1:] < offsets[:-1]).any():
        return False
    rest = tar.members(file.read, end, file.size)
    return not any(member.is_damaged or tar.split_name(member.name) for member in rest)


_open_files: dict[Shard, _File | RemoteFile] = {}


def _open(shard: Shard) -> _File | RemoteFile:
    """The latest shards stay open, on a small share of the descriptors that the process may have."""
    if (file := _open_files.get(shard)) is None:
        if file_stamp(shard.path) != shard.stamp:
            raise ValueError("the shard has changed since the run started")
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        kept = min(limit // 8, _HELD_INDEXES) if limit > 0 else _HELD_INDEXES
        for oldest in list(_open_files)[: -max(kept, 1)]:
            _open_files.pop(oldest, None)
        file = _open_files[shard] = _open_plain(shard.path)
    return file


@lru_cache(maxsize=_HELD_INDEXES)
def _index_of(shard: Shard) -> _Index:
    index = _read_index(shard.offsets)
    if index is None or len(index) != shard.samples:  # Someone cleared the cache during the run.
        index = _Index(_build_index(_open(shard)))
    return index


def _members(file: _File | RemoteFile, start: int, stop: int) -> Iterator[tuple[tar.Member, tar.Read]]:
    """The members between two offsets, each with a way to read it. A short stretch takes one read in all."""
    read = file.read
    if stop - start <= _ONE_READ_BYTES:
        whole = file.read(start, stop - start)

        def read(offset: int, size: int) -> bytes:
            return whole[offset - start : offset - start + size]

    return ((member, read) for member in tar.members(read, start, stop))


def read_sample(
    shard: Shard, number: int, limits: Limits, wanted: Collection[str] | None = None
) -> tuple[str, dict[str, bytes]]:
    """The key of a sample, and the bytes of its parts: all, or the `wanted` ones with the others empty."""
    file = _open(shard)
    stretches = _index_of(shard).stretches(number)
    key = None
    parts = {}
    for member, read in (entry for start, stop in stretches for entry in _members(file, start, stop)):
        names = tar.split_name(member.name)
        if member.is_damaged or (names and member.problem):
            raise ValueError(member.problem)
        if names is None:
            continue
        if key not in (None, names[0]):
            raise ValueError(f"the index does not match the shard. Delete {shard.path}.idx")
        key, part = names
        if part in parts:
            raise ValueError(f"it has the part {part} twice")
        parts[part] = b""
        if wanted is None or part in wanted:
            limits.check_size(member.size, member.name)
            parts[part] = read(member.data, member.size)
    if key is None:
        start, stop = stretches[0]
        raise ValueError("the shard is cut short: it has no end mark" if start == stop else "it holds no file")
    return key, parts


def sample_spans(shard: Shard, number: int) -> list[Span]:
    """The remote bytes of a sample."""
    stretches = _index_of(shard).stretches(number) if _is_plain_url(shard.path) else []
    return [Span(shard.path, start, stop) for start, stop in stretches]


def sample_key(shard: Shard, number: int) -> str:
    """The key of a sample, or its place if none can be read."""
    try:
        members = tar.members(_open(shard).read, *_index_of(shard).stretches(number)[0])
        found = (tar.split_name(member.name) for member in members)
        return next(names[0] for names in found if names)
    except (OSError, ValueError, StopIteration):
        return f"(sample {number})"
