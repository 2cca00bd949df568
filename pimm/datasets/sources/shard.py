"""One tar shard with its index, so that any sample is one read away.

The index is Energon's `<shard>.idx` where that exists and fits: n + 1 little-endian uint64 offsets. Otherwise it is
built once and kept in the cache, under the shard's path, size and time, so the data's folder is never written to.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pimm.datasets.sources import tar
from pimm.datasets.sources.decoding import Limits
from pimm.utils.cache import cache_dir, write_atomically
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_INDEX_VERSION = 1
_OPEN_SHARDS = 256
_ONE_READ_BYTES = 2**24
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}


class Shard(NamedTuple):
    """`offsets` is the index file or, where none could be written, its content. `stamp` is size and time."""

    path: str
    stamp: tuple[int, int]
    offsets: str | bytes
    samples: int


class _File:
    """Reads by offset, so forked workers and threads can share it. Closes once nothing refers to it."""

    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.descriptor = os.open(path, os.O_RDONLY)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (more := os.pread(self.descriptor, size - len(data), offset + len(data))):
            data += more  # One read gives at most 2 GiB.
        return data

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # At exit, `os` may be gone.
        if self.descriptor >= 0:
            close(self.descriptor)


def index_shard(path: str) -> Shard:
    """Find or build the index of the shard at an absolute `path`."""
    if not os.path.isfile(path):
        raise ConfigError(f"there is no shard {path}.")
    status = os.stat(path)
    stamp = (status.st_size, status.st_mtime_ns)
    digest = hashlib.blake2b(ascii((path, stamp)).encode(), digest_size=16).hexdigest()
    cached = cache_dir("shards", digest[:2], f"{digest}.v{_INDEX_VERSION}.idx")
    file = _File(path)
    for index in (str(cached), f"{path}.idx"):
        offsets = _read_index(index)
        if offsets is not None and _fits(offsets, file, status.st_size):
            return Shard(path, stamp, index, len(offsets) - 1)
    _check_is_tar(path, file)
    offsets = np.array([start for _, start in tar.sample_starts(file.read, status.st_size)], dtype="<u8")
    try:
        write_atomically(cached, offsets.tobytes())
    except OSError as error:
        _warn_once(f"Shard indexes are not cached: {error.strerror}. Set PIMM_CACHE to a folder that can be written.")
        return Shard(path, stamp, offsets.tobytes(), len(offsets) - 1)
    return Shard(path, stamp, str(cached), len(offsets) - 1)


@lru_cache(maxsize=1)
def _warn_once(message: str) -> None:
    logger.warning(message)


def _read_index(index: str | bytes) -> np.ndarray | None:
    try:
        if isinstance(index, str):
            with open(index, "rb") as file:
                index = file.read()
        return np.frombuffer(index, dtype="<u8") if index else None
    except (OSError, ValueError):
        return None


def _fits(offsets: np.ndarray, file: _File, size: int) -> bool:
    """Whether the offsets rise, and end where the shard's samples do. A rewritten shard's index does not."""
    end = int(offsets[-1])
    if end > size or (offsets[1:] < offsets[:-1]).any():
        return False
    return not any(member.is_damaged or tar.split_name(member.name) for member in tar.members(file.read, end, size))


def _check_is_tar(path: str, file: _File) -> None:
    start = file.read(0, tar.BLOCK)
    kind = next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)
    if kind and start[257:262] != b"ustar":
        raise ConfigError(f"{path} is compressed with {kind}, so its samples cannot be sought. Use a plain .tar.")


@lru_cache(maxsize=_OPEN_SHARDS)
def _open(shard: Shard) -> tuple[_File, np.ndarray]:
    file = _File(shard.path)
    status = os.fstat(file.descriptor)
    if (status.st_size, status.st_mtime_ns) != shard.stamp:
        raise ValueError("the shard has changed since the run started")
    offsets = _read_index(shard.offsets)
    if offsets is None or len(offsets) != shard.samples + 1:  # Someone cleared the cache during the run.
        offsets = np.array([start for _, start in tar.sample_starts(file.read, status.st_size)])
    return file, offsets


def read_sample(
    shard: Shard, number: int, limits: Limits, wanted: Collection[str] | None = None
) -> tuple[str, dict[str, bytes]]:
    """The key of a sample, and the bytes of its parts: all, or the `wanted` ones with the others empty."""
    file, offsets = _open(shard)
    start, stop = offsets[number : number + 2].tolist()
    read = file.read
    if stop - start <= _ONE_READ_BYTES:
        whole = file.read(start, stop - start)

        def read(offset: int, size: int) -> bytes:
            return whole[offset - start : offset - start + size]

    key, parts = None, {}
    for member in tar.members(read, start, stop):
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
        if wanted is None or part in wanted:
            limits.check_size(member.size, member.name)
        parts[part] = read(member.data, member.size) if wanted is None or part in wanted else b""
    if key is None:
        raise ValueError("the shard is cut short: it has no end mark" if start == stop else "it holds no file")
    return key, parts


def sample_key(shard: Shard, number: int) -> str:
    """The key of a sample, or its place if none can be read."""
    try:
        file, offsets = _open(shard)
        found = (
            tar.split_name(member.name) for member in tar.members(file.read, *offsets[number : number + 2].tolist())
        )
        return next(names[0] for names in found if names)
    except (OSError, ValueError, StopIteration):
        return f"(sample {number})"
