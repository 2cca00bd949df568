"""Reads the headers of a tar file (ustar, GNU and pax), and groups its members into WebDataset samples.

Unlike `tarfile`, it goes on after a damaged header, and works on any stretch of the file. Nothing is extracted.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
_ZEROS = bytes(BLOCK)
_MAX_EXTENSION_BYTES = 2**20
# The type flags of a header.
_FILES = b"0\x007"
_LINKS = b"12"
_EXTENSIONS = b"xgLKX"

Read = Callable[[int, int], bytes]  # (offset, size) to bytes, fewer at the end of the file.


class Member(NamedTuple):
    """A file in a tar. Its first header is at `start`, and its content at `data`. A `problem` makes it unusable."""

    name: str
    start: int
    data: int
    size: int
    problem: str | None = None
    is_damaged: bool = False

    @property
    def end(self) -> int:
        return self.data + -(-self.size // BLOCK) * BLOCK


def members(read: Read, start: int, stop: int) -> Iterator[Member]:
    """The files between two offsets. Damage comes as a member with a `problem`, which spans all that is unreadable."""
    at = start
    extended: dict[bytes, bytes] = {}
    while at < stop:
        header = read(at, BLOCK)
        if header == _ZEROS and not extended:  # An end mark, after which concatenated archives go on.
            start = at = at + BLOCK
            continue
        size = _size(header)
        if size is not None and header[156] in _FILES and not extended and (end := at + BLOCK + size) <= stop:
            yield Member(_name(header, extended), start, at + BLOCK, size)  # The usual case, kept short.
            start = at = end + -size % BLOCK
            continue
        try:
            if size is None:
                raise ValueError
            if header[156] in _EXTENSIONS:
                extended |= _extension(header[156:157], read, at + BLOCK, size)
                at = Member("", start, at + BLOCK, size).end
                continue
            size = _natural(extended[b"size"]) if b"size" in extended else size
        except ValueError:
            resume = _next_header(read, at + BLOCK, stop)
            problem = "the shard is cut short" if len(header) < BLOCK else f"the tar header at byte {at} is damaged"
            yield Member(_name(header, extended), start, resume, 0, problem, True)
            start = at = resume
            extended = {}
            continue
        member = Member(_name(header, extended), start, at + BLOCK, size)
        if member.data + size > stop:
            yield Member(member.name, start, stop, 0, f"the shard is cut short within {member.name}", True)
            return
        if header[156] in _LINKS or header[156:157] == b"S" or b"GNU.sparse.name" in extended:
            yield member._replace(problem=f"{member.name} is a link or a sparse file. Archive the file itself")
        elif header[156] in _FILES:
            yield member
        start = at = member.end
        extended = {}


def split_name(name: str) -> tuple[str, str] | None:
    """The key and the lower-case part of a member, or None for a dot file or a name without a part."""
    folder, slash, file = name.rpartition("/")
    stem, _, part = file.partition(".")
    return (folder + slash + stem, part.lower()) if stem and part else None


def sample_starts(read: Read, size: int) -> tuple[list[int], list[int]]:
    """The offsets of each run of members with one key and of the last one's end, and the sample that each run is of.

    A run joins the last sample with its key, unless that has one of its parts already, as when archives were joined.
    Damage is laid to the sample whose name it bears, else it is a sample of its own. So is a missing end mark.
    """
    starts: list[int] = []
    runs: list[tuple[str, list[str]]] = []
    end = 0
    is_broken = False
    for member in members(read, 0, size):
        names = split_name(member.name)
        if names is None and not member.is_damaged:
            continue
        key, part = names or (f"(byte {member.start})", "")
        if not runs or runs[-1][0] != key:
            starts.append(member.start)
            runs.append((key, []))
        runs[-1][1].append(part)
        end = min(member.end, size)
        is_broken = member.is_damaged
    ends_in_damage = is_broken and end == size
    if not ends_in_damage and (size - end < BLOCK or read(size // BLOCK * BLOCK - BLOCK, BLOCK) != _ZEROS):
        starts.append(end)
        runs.append(("(end)", []))
    return [*starts, end], _samples_of_runs(runs)


def _samples_of_runs(runs: list[tuple[str, list[str]]]) -> list[int]:
    """The number of the sample that each run, a key with its parts, belongs to."""
    owners = []
    count = 0
    latest: dict[str, tuple[int, list[str]]] = {}
    for key, parts in runs:
        if key in latest and set(parts).isdisjoint(latest[key][1]):
            latest[key][1].extend(parts)
        else:
            latest[key] = (count, parts)
            count += 1
        owners.append(latest[key][0])
    return owners


def _size(header: bytes) -> int | None:
    """The size that a header states, or None if it is not a sound header."""
    if len(header) < BLOCK:
        return None
    try:
        # Adler-32's low half is 1 plus the sum of the bytes, modulo 65521, and ten times faster than `sum`.
        total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
        if (total - _natural(header[148:156], 8)) % 65521:
            return None
        return int.from_bytes(header[125:136], "big") if header[124] == 0x80 else _natural(header[124:136], 8)
    except ValueError:
        return None


def _natural(field: bytes, base: int = 10) -> int:
    if (value := int(field.strip(b" \0") or b"0", base)) < 0:
        raise ValueError
    return value


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"path")
    if name is None:
        name = header[:100].partition(b"\0")[0]
        if header[257:263] == b"ustar\0" and header[345:346].strip(b"\0"):
            name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode(errors="backslashreplace")


def _extension(kind: bytes, read: Read, at: int, size: int) -> dict[bytes, bytes]:
    """What an extension header says about the next member. Raises ValueError if it is damaged."""
    if size > _MAX_EXTENSION_BYTES or len(body := read(at, size)) < size:
        raise ValueError
    if kind == b"L":
        return {b"path": body.partition(b"\0")[0]}
    records = {}
    done = 0
    while kind in b"xX" and done < size:  # Each record is "<its length> <key>=<value>\n".
        space = body.index(b" ", done)
        stop = done + _natural(body[done:space])
        if not space < stop <= size:
            raise ValueError
        key, _, value = body[space + 1 : stop - 1].partition(b"=")
        records[key] = value
        done = stop
    return records


def _next_header(read: Read, at: int, stop: int) -> int:
    while at < stop and _size(read(at, BLOCK)) is None:
        at += BLOCK
    return min(at, stop)
