"""Reads remote files by ranges, through a cache of blocks on disk that all processes of a machine share.

A block is a file named after its source's URL and version. Neighbours that are missing come in one request, and a lock
for each keeps two processes from fetching it twice. Past $PIMM_CACHE_GB, the least recently used blocks go.
"""

import fcntl
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pimm.utils.errors import ConfigError, StorageError
from pimm.utils.fs import remote
from pimm.utils.fs.atomic import write_atomically
from pimm.utils.fs.cache import cache_dir

BLOCK_BYTES = 2**19
_BLOCKS_PER_REQUEST = 8
_MOST_BYTES_AHEAD = 2**28
_READS_IN_ORDER = 8  # A shuffled reader does this many by chance once in 40,000 times.
_DEFAULT_GB = 20


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("PIMM_CACHE_GB") or _DEFAULT_GB
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(float(text) * 1e9)
    raise ConfigError(f"PIMM_CACHE_GB={text!r} must be a number above 0.")


def blocks_ahead(readers: int = 1) -> int:
    """How many blocks each of a machine's `readers` may fetch ahead, without pushing the others' out of the cache."""
    return min(_MOST_BYTES_AHEAD, cache_limit() // (4 * readers)) // BLOCK_BYTES


class RemoteFile:
    """One version of a file. Threads may share it. The longer it is read in order, the further it fetches ahead."""

    def __init__(self, entry: remote.Entry) -> None:
        self.entry = entry
        self.size = entry.size
        self._prefix = str(cache_dir("blocks-v1", hashlib.blake2b(ascii(entry).encode(), digest_size=16).hexdigest()))
        self._streak = self._streak_start = self._last_stop = self._requested = 0

    def blocks(self, start: int, stop: int) -> range:
        """The numbers of the blocks that hold these bytes."""
        return range(start // BLOCK_BYTES, math.ceil(min(stop, self.size) / BLOCK_BYTES))

    def read(self, offset: int, size: int) -> bytes:
        """`size` bytes, or fewer at the end of the file."""
        stop = min(offset + size, self.size)
        parts = []
        numbers = self.blocks(offset, stop) if offset < stop else range(0)
        self._fetch_ahead(offset, stop)
        for number in numbers:
            first = number * BLOCK_BYTES
            start = max(offset - first, 0)
            end = min(stop - first, BLOCK_BYTES)
            while (part := self._read_cached(number, start, end)) is None:
                fetched = self.fetch(range(number, min(numbers.stop, number + _BLOCKS_PER_REQUEST)), waits=True)
                if number in fetched:
                    part = bytes(fetched[number][start:end])
                    break
            parts.append(part)
        return b"".join(parts)

    def _fetch_ahead(self, start: int, stop: int) -> None:
        if not 0 <= start - self._last_stop <= _BLOCKS_PER_REQUEST * BLOCK_BYTES:
            self._streak = 0
            self._streak_start = start
            self._requested = 0
        self._streak = self._streak + 1
        self._last_stop = stop
        if self._streak >= _READS_IN_ORDER:
            wanted = self.blocks(stop, stop + 4 * (stop - self._streak_start))[: blocks_ahead(4)]
            if self._requested < wanted.start + len(wanted) // 2:
                numbers = range(max(wanted.start, self._requested), wanted.stop)
                prefetch((self, number) for number in numbers if not self.touch(number))
                self._requested = wanted.stop

    def derived(self, name: str, make: Callable[[], bytes]) -> Path:
        """A file of the bytes that `make` computes from this one. It is cached, and may be evicted, like a block."""
        path = Path(f"{self._prefix}.{name}")
        if not self.touch(name):
            with self._using_cache(), self._claim(name, waits=True) as is_missing:
                if is_missing:
                    data = make()
                    _make_room(path.parent, len(data))
                    write_atomically(path, data)
        return path

    @contextmanager
    def _using_cache(self) -> Iterator[None]:
        try:
            Path(self._prefix).parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            if error.errno is None:  # A library's complaint about the content.
                raise
            raise _cache_error(self._prefix, error) from error

    def _read_cached(self, number: int, start: int, stop: int) -> bytes | None:
        path = f"{self._prefix}.{number}"
        try:
            with open(path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), stop - start, start)
            if len(data) == stop - start:
                return data
            os.unlink(path)  # Cut short by a loss of power.
        except FileNotFoundError:
            pass
        except OSError as error:
            raise _cache_error(self._prefix, error) from error
        return None

    def touch(self, number: int | str) -> bool:
        """Whether the block is in the cache, where it now counts as the latest."""
        try:
            os.utime(f"{self._prefix}.{number}")
        except OSError:
            return False
        return True

    def fetch(self, numbers: range, waits: bool = False) -> dict[int, memoryview]:
        """Fetch the blocks that are neither cached nor on their way, and return those. `waits` for the first one."""
        fetched = {}
        with self._using_cache(), ExitStack() as locks:
            claimed = [n for n in numbers if locks.enter_context(self._claim(n, waits and n == numbers[0]))]
            for run in _runs(claimed):
                data = memoryview(self._request(run.start * BLOCK_BYTES, min(run.stop * BLOCK_BYTES, self.size)))
                _make_room(Path(self._prefix).parent, len(data))
                for place, number in enumerate(run):
                    fetched[number] = data[place * BLOCK_BYTES : (place + 1) * BLOCK_BYTES]
                    write_atomically(Path(f"{self._prefix}.{number}"), fetched[number], durable=False)
        return fetched

    @contextmanager
    def _claim(self, number: int | str, waits: bool) -> Iterator[bool]:
        """Whether it falls to the caller to fetch the block."""
        lock = Path(f"{self._prefix}.{number}.lock")
        with _locked(lock, waits) as descriptor:
            try:
                yield descriptor is not None and not os.path.exists(f"{self._prefix}.{number}")
            finally:
                if descriptor is not None:
                    lock.unlink(missing_ok=True)

    def _request(self, start: int, stop: int) -> bytes:
        url = self.entry.url
        with suppress(FileNotFoundError):
            data = remote.read(url, start, stop)
            # A part of another version would not fit the parts that were read before.
            if len(data) == stop - start and (len(data) == self.size or remote.stat(url) == self.entry):
                return data
        raise StorageError(f"{url} was changed or removed while it was being read.")


def _cache_error(prefix: str, error: OSError) -> StorageError:
    remedy = "Set PIMM_CACHE to a folder with room, or lower PIMM_CACHE_GB."
    return StorageError(f"The cache in {os.path.dirname(prefix)} cannot be used: {error.strerror}. {remedy}")


def _runs(numbers: Iterable[int]) -> list[range]:
    """Rising numbers as ranges, each short enough for one request."""
    runs: list[range] = []
    for number in numbers:
        if runs and runs[-1].stop == number and len(runs[-1]) < _BLOCKS_PER_REQUEST:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs


@contextmanager
def _locked(path: Path, waits: bool = True) -> Iterator[int | None]:
    """The file's descriptor or, if another holds it and the caller does not wait, None."""
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_held = True
        except BlockingIOError:
            is_held = False
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # Closing is not enough, if a child was forked since.
        yield descriptor if is_held else None


def _make_room(folder: Path, size: int) -> None:
    """Add `size` bytes to the count that all processes share, and evict if that passes the limit."""
    with _locked(folder.with_suffix(".size")) as descriptor:
        assert descriptor is not None
        used = int.from_bytes(os.pread(descriptor, 8, 0), "little") + size
        limit = cache_limit()
        if used > limit:
            used = _evict(folder, limit * 3 // 4 - size) + size
        os.pwrite(descriptor, used.to_bytes(8, "little"), 0)


def _evict(folder: Path, target: int) -> int:
    """Remove the oldest blocks until `target` bytes are left at most. Returns how many are."""
    files = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
    used = sum(size for _, size, _ in files)
    for changed, size, name in sorted(files):
        is_in_use = (name.startswith(".") or name.endswith(".lock")) and changed > time.time() - 3600
        if used > target and not is_in_use:
            (folder / name).unlink(missing_ok=True)
            used -= size
    return used


def prefetch(blocks: Iterable[tuple[RemoteFile, int]]) -> None:
    """Fetch these blocks in the background, neighbours in one request, and first what is named first."""
    places: dict[RemoteFile, dict[int, int]] = {}
    for place, (file, number) in enumerate(blocks):
        places.setdefault(file, {}).setdefault(number, place)
    requests = []
    for file, place_of in places.items():
        requests += [(min(place_of[number] for number in run), file, run) for run in _runs(sorted(place_of))]
    for _, file, run in sorted(requests, key=lambda request: request[0]):
        remote.in_background(partial(file.fetch, run))
