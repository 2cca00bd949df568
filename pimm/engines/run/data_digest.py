"""Notices that a run's training data has changed, also where it has been copied to another place.

The digest covers the files' names and sizes, the samples' ids, and as much content as is read in about a second.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from pimm.datasets.protocol import is_stream, source_files_of
from pimm.utils.errors import some
from pimm.utils.fs import AnyPath, absolute, file_stamp, is_url
from pimm.utils.redaction import redact

#: The list of the files in a run's folder. It serves only to name those that have changed.
LISTING = "data_files.json"
_LISTING_VERSION = 1

_MOST_IDS = 10_000
_MOST_LOCAL_FILES_READ = 1000
_MOST_REMOTE_FILES_ASKED = 100
_BYTES_READ = 2**28
_PIECES_OF_LARGE_FILE = 16


class DataDigest(NamedTuple):
    """`summary` goes into the run's metadata. `files` has each file's size and checksum, by its relative name."""

    summary: dict[str, Any]
    files: dict[str, str]

    @classmethod
    def of(cls, dataset: Any) -> "DataDigest":
        paths = sorted({absolute(file) for file in source_files_of(dataset)})
        root = os.path.commonprefix(paths).rpartition("/")[0]
        is_remote = any(map(is_url, paths))
        stamps = _remote_stamps(paths) if is_remote else _local_stamps(paths)
        files = {redact(path.removeprefix(f"{root}/")): stamps.get(path, "") for path in paths}
        summary = {
            "files": len(files),
            "names": _digest(list(files)),
            "contents": _digest(list(files.values())),
            # A remote file is known by its version, which means nothing at another URL.
            "contents_at": redact(root) if is_remote else "disk",
            "ids": None if is_remote else _digest(_sample_ids(dataset)),  # Reading them would fetch much of the data.
        }
        return cls(summary, files)

    def listing(self) -> bytes:
        return json.dumps({"format_version": _LISTING_VERSION, "files": self.files}, indent=0).encode()

    def change_since(self, saved: Mapping[str, Any] | None, run: AnyPath | None) -> str | None:
        """What differs from the `saved` summary, which is that of the run in the folder `run`."""
        current = self.summary
        if saved is None:  # Formats before 3 have none.
            return None
        compares_contents = saved["contents_at"] == current["contents_at"]
        if saved["names"] != current["names"] or (compares_contents and saved["contents"] != current["contents"]):
            named = _changed_files(_read_listing(run), self.files, compares_contents)
            return named or f"its files have changed (there were {saved['files']}, and are {current['files']})"
        if saved["ids"] and current["ids"] and saved["ids"] != current["ids"]:
            return "it has other samples, or the same in another order"
        return None


def _spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many of them, evenly spaced."""
    return items[:: len(items) // (most + 1) + 1]


def _digest(texts: list[str]) -> str:
    return hashlib.blake2b(ascii(texts).encode(), digest_size=8).hexdigest()


def _sample_ids(dataset: Any) -> list[str]:
    """Without their folders, which the files' names cover."""
    if is_stream(dataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "sample_id"):
        return []
    return [str(dataset.sample_id(index)).rpartition("/")[2] for index in _spread(range(len(dataset)), _MOST_IDS)]


def _remote_stamps(urls: list[str]) -> dict[str, str]:
    return {url: str(file_stamp(url)) for url in _spread(urls, _MOST_REMOTE_FILES_ASKED)}


def _local_stamps(paths: list[str]) -> dict[str, str]:
    sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    stamps = {path: str(size) for path, size in sizes.items()}
    read = _spread(list(sizes), _MOST_LOCAL_FILES_READ)
    for path in read:
        with suppress(PermissionError):  # It is counted as a bad sample once it is loaded.
            stamps[path] += f" {_checksum(path, sizes[path], _BYTES_READ // len(read)):08x}"
    return stamps


def _checksum(path: str, size: int, budget: int) -> int:
    """Of the whole file if it has at most `budget` bytes, and else of that many from all over it."""
    piece = budget // _PIECES_OF_LARGE_FILE
    checksum = 0
    with open(path, "rb") as file:
        for start in range(0, size, max(piece, size // _PIECES_OF_LARGE_FILE)):
            file.seek(start)
            checksum = zlib.crc32(file.read(piece), checksum)
    return checksum


def _read_listing(run: AnyPath | None) -> dict[str, str]:
    if run is not None:
        with suppress(OSError, ValueError, KeyError):
            return json.loads((run / LISTING).read_bytes())["files"]
    return {}


def _changed_files(saved: dict[str, str], current: dict[str, str], compares_contents: bool) -> str:
    if not saved:
        return ""
    changes = {"gone": sorted(saved.keys() - current.keys()), "new": sorted(current.keys() - saved.keys())}
    if compares_contents:
        both = sorted(saved.keys() & current.keys())
        changes["changed"] = [
            name for name in both if _differ(saved[name], current[name], saved.keys() == current.keys())
        ]
    return "; ".join(f"{kind}: {some(names, 5)}" for kind, names in changes.items() if names)


def _differ(saved: str, current: str, is_same_list: bool) -> bool:
    """With another list of files, other bytes were read, and only the sizes compare."""
    if is_same_list:
        return saved != current
    return bool(saved and current) and saved.split()[0] != current.split()[0]
