"""A file of JSON records, any of which can be sought: JSON Lines, or one JSON list. Only their index is in memory."""

import io
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from pimm.datasets.sources.decoding import Limits, decode_json
from pimm.datasets.sources.files import cached_copy, remote_index, unpacked
from pimm.utils.errors import ConfigError
from pimm.utils.fs import Span, file_size, file_stamp, is_url, open_file, remote_file, write_atomically
from pimm.utils.text import decode_text

_CHUNK = 2**20
_INDEX_VERSION = 1
_BLANK = b" \t\r\n\x1a\xef\xbb\xbf"  # With the old end-of-file mark, and the bytes of a BOM.
_OTHER, _QUOTE, _COMMA, _OPENS, _CLOSES = range(5)
_KINDS = np.zeros(256, np.uint8)
_KINDS[list(b'",[{]}')] = _QUOTE, _COMMA, _OPENS, _OPENS, _CLOSES, _CLOSES


class RecordFile:
    """The records of one file. One that is compressed, in UTF-16, or has bare carriage returns is read from a copy."""

    def __init__(self, path: str, limits: Limits) -> None:
        self.path = path
        self.limits = limits
        self.stamp = file_stamp(path)
        try:
            if is_url(path):
                self._index_remote()
            else:
                self._build_index()
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error

    def _build_index(self) -> None:
        self._plain = self._plain_copy()
        edges = self._list_edges()
        self.is_list = edges is not None
        if edges is None:
            edges = self._line_edges()
        self._numbers, self._starts, self._stops = self._index(edges)

    def _index_remote(self) -> None:
        """Building an index reads the whole file, so that of a remote one is cached."""
        cached = remote_index(self.path, f"v{_INDEX_VERSION}.npz")
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(cached) as arrays:
            self._numbers, self._starts, self._stops = arrays["records"]
            self.is_list = bool(arrays["is_list"])
            self._plain = self.path if arrays["is_plain"] else self._plain_copy()
            return
        self._build_index()
        records = np.stack([self._numbers, self._starts, self._stops])
        content = io.BytesIO()
        np.savez(content, records=records, is_list=self.is_list, is_plain=self._plain == self.path)
        write_atomically(cached, content.getvalue())

    def _plain_copy(self) -> str:
        path = unpacked(self.path)
        with open_file(path) as file:
            head = file.read(_CHUNK)
        encoding = json.detect_encoding(head)
        if encoding.startswith("utf-8") and (b"\n" in head or b"\r" not in head):
            return path

        def write(copy: BinaryIO) -> None:
            target = io.TextIOWrapper(copy, "utf-8", "surrogateescape", "\n")
            with io.TextIOWrapper(open_file(path), encoding, "surrogateescape") as source:
                shutil.copyfileobj(source, target)
            target.detach()

        return cached_copy(self.path, "utf8", write)

    def _read(self, offset: int, size: int) -> bytes:
        if file_stamp(self.path) != self.stamp:
            raise ValueError("the file has changed since the run started")
        if self._plain != self.path and not os.path.exists(self._plain):  # Someone cleared the cache during the run.
            self._plain = self._plain_copy()
        if is_url(self._plain):
            return remote_file(self._plain).read(offset, size)
        with open(self._plain, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def _chunks(self, start: int = 0, stop: int = 2**62) -> Iterator[tuple[int, bytes]]:
        while start < stop and (chunk := self._read(start, min(_CHUNK, stop - start))):
            yield start, chunk
            start += len(chunk)

    def _is_blank(self, start: int, stop: int = 2**62) -> bool:
        return not any(chunk.strip(_BLANK) for _, chunk in self._chunks(start, stop))

    def _line_edges(self) -> np.ndarray:
        ends = [offset + np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) for offset, data in self._chunks()]
        return np.concatenate([[-1], *ends, [file_size(self._plain)]])

    def _list_edges(self) -> np.ndarray | None:
        """The places of a list's brackets and of the commas between its records, or None for JSON Lines."""
        first = self._read(0, _CHUNK).lstrip(_BLANK).partition(b"\n")[0].rstrip()
        if not first.startswith(b"[") and first != b"{":  # A lone brace opens one record that is spread over lines.
            return None
        try:
            edges = self._scan()
        except ValueError:
            if ".jsonl" in os.path.basename(self.path).lower():  # Lines after all, of which the first is damaged.
                return None
            raise
        if first.startswith(b"["):
            return edges
        return np.array([edges[0] - 1, edges[-1] + 1])

    def _scan(self) -> np.ndarray:
        """Follows the depth of the brackets outside strings, to the one that closes the first."""
        edges = [np.zeros(0, np.int64)]
        depth = 0
        for places, kinds in _punctuation(self._chunks()):
            depths = depth + np.cumsum((kinds == _OPENS).astype(np.int64) - (kinds == _CLOSES))
            if depths.max(initial=0) > self.limits.max_json_depth:
                raise ValueError(f"the JSON is nested deeper than limits.max_json_depth={self.limits.max_json_depth}")
            edges.append(places[((depths == 1) & (kinds != _CLOSES)) | (depths == 0)])
            if len(closed := places[depths <= 0]):
                if not self._is_blank(int(closed[0]) + 1):
                    raise ValueError(f"the JSON ends at line {self._line(closed[0])}, but the file goes on")
                return np.concatenate(edges)
            if len(depths):
                depth = int(depths[-1])
        start = int(np.concatenate(edges)[-1]) + 1
        head = self._read(start, _CHUNK)
        raise ValueError(f"the JSON does not end after line {self._line(start + len(head) - len(head.lstrip()))}")

    def _line(self, place: int) -> int:
        return 1 + sum(chunk.count(b"\n") for _, chunk in self._chunks(0, int(place)))

    def _index(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The number, start and end of each stretch between two edges that is not blank."""
        starts = edges[:-1] + 1
        stops = edges[1:]
        is_record = stops > starts
        for offset, chunk in self._chunks():
            numbers = np.arange(*np.searchsorted(starts, [offset, offset + len(chunk)]))
            is_doubtful = np.isin(np.frombuffer(chunk, np.uint8)[starts[numbers] - offset], list(_BLANK))
            for number in numbers[is_doubtful & is_record[numbers]].tolist():
                start = int(starts[number])
                stop = int(stops[number])
                if not chunk[start - offset : stop - offset].strip(_BLANK):
                    is_record[number] = not self._is_blank(offset + len(chunk), stop)
        return np.flatnonzero(is_record), starts[is_record], stops[is_record]

    def __len__(self) -> int:
        return len(self._numbers)

    def place(self, number: int) -> str:
        """`file:line`, or `file[index]` in a list."""
        if self.is_list:
            return f"{self.path}[{number}]"
        return f"{self.path}:{self._numbers[number] + 1}"

    def spans(self, number: int) -> list[Span]:
        """The remote bytes of a record."""
        if not is_url(self._plain):
            return []
        return [Span(self._plain, int(self._starts[number]), int(self._stops[number]))]

    def record(self, number: int) -> Any:
        start = int(self._starts[number])
        size = int(self._stops[number]) - start
        self.limits.check_record_size(size)
        try:
            return decode_json(decode_text(self._read(start, size)), self.limits)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}") from None


def _punctuation(chunks: Iterator[tuple[int, bytes]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each chunk of JSON, the places and kinds of its brackets and commas outside strings."""
    quotes = 0
    open_escape = b""
    for offset, chunk in chunks:
        # Escapes are blanked, so that each quote that remains opens or closes a string.
        text = (open_escape + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(open_escape) :]
        open_escape = b"\\" if text.endswith(b"\\") else b""
        kinds = _KINDS[np.frombuffer(text, np.uint8)]
        places = np.flatnonzero(kinds)
        kinds = kinds[places]
        is_quote = kinds == _QUOTE
        is_outside = ((quotes + np.cumsum(is_quote)) % 2 == 0) & ~is_quote
        quotes += int(np.count_nonzero(is_quote))
        yield offset + places[is_outside], kinds[is_outside]
