"""A file of JSON records, any of which can be sought: JSON Lines, or one JSON list."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from pimm.datasets.packing.fingerprint import file_stamp
from pimm.datasets.sources.decoding import Limits, decode_json, decode_text, wide_encoding
from pimm.utils.errors import ConfigError

_CHUNK = 2**22
_BLANK = b" \t\r\n\x1a\xef\xbb\xbf"  # With the old end-of-file mark, and the bytes of a BOM.
_NOT_TEXT = {b"\x1f\x8b": "compressed with gzip", b"PK\x03\x04": "a zip archive", b"PAR1": "Parquet"}


class RecordFile:
    """JSON Lines stay on disk, behind an index of their lines. A list is held in memory, as compact lines."""

    def __init__(self, path: str, limits: Limits) -> None:
        self.path, self.limits, self.stamp = path, limits, file_stamp(path)
        self.is_list = False
        self._memory: bytes | None = None
        try:
            self._open()
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error

    def _open(self) -> None:
        with open(self.path, "rb") as file:
            head = file.read(_CHUNK)
        if kind := next((name for magic, name in _NOT_TEXT.items() if head.startswith(magic)), None):
            raise ValueError(f"it is {kind}. Give JSON or JSON Lines as plain text")
        if encoding := wide_encoding(head) or (json.detect_encoding(head) if b"\0" in head[:2] else None):
            self._memory = Path(self.path).read_bytes().decode(encoding).encode()
            head = self._memory[:_CHUNK]
        if b"\r" in head and b"\n" not in head:
            self._memory = (self._memory or Path(self.path).read_bytes()).replace(b"\r", b"\n")
            head = self._memory[:_CHUNK]
        first = head.lstrip(_BLANK).partition(b"\n")[0].rstrip()
        if first.startswith(b"[") or first == b"{":  # A lone brace opens one record that is spread over lines.
            self._load_list()
        self._lines, self._starts, self._stops = self._index()

    def _load_list(self) -> None:
        try:
            content = decode_json(decode_text(self._memory or Path(self.path).read_bytes()), self.limits)
        except ValueError:
            if self.path.lower().endswith(".jsonl"):  # Lines after all, of which the first is damaged.
                return
            raise
        records = content if isinstance(content, list) else [content]
        self._memory, self.is_list = "\n".join(map(json.dumps, records)).encode(), True

    def _read(self, offset: int, size: int) -> bytes:
        if self._memory is not None:
            return self._memory[offset : offset + size]
        with open(self.path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self.stamp:
                raise ValueError("the file has changed since the run started")
            return os.pread(file.fileno(), size, offset)

    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The number, start and end of each line that is not blank."""
        ends, size = [np.array([-1])], 0
        while chunk := self._read(size, _CHUNK):
            ends.append(size + np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
            size += len(chunk)
        edges = np.concatenate([*ends, [size]])
        starts, stops = edges[:-1] + 1, edges[1:]
        is_record = stops > starts
        for offset in range(0, size, _CHUNK):
            chunk = self._read(offset, _CHUNK)
            lines = np.arange(*np.searchsorted(starts, [offset, offset + len(chunk)]))
            is_doubtful = np.isin(np.frombuffer(chunk, np.uint8)[starts[lines] - offset], list(_BLANK))
            for line in lines[is_doubtful & is_record[lines]].tolist():
                start, stop = int(starts[line]), int(stops[line])
                is_record[line] = bool(
                    chunk[start - offset : stop - offset].strip(_BLANK) or self._read(start, stop - start).strip(_BLANK)
                )
        return np.flatnonzero(is_record), starts[is_record], stops[is_record]

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, number: int) -> str:
        """`file:line`, or `file[index]` in a list."""
        return f"{self.path}[{number}]" if self.is_list else f"{self.path}:{self._lines[number] + 1}"

    def record(self, number: int) -> Any:
        start, size = int(self._starts[number]), int(self._stops[number] - self._starts[number])
        self.limits.check_size(size, "the record")
        try:
            return decode_json(decode_text(self._read(start, size)), self.limits)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error.msg} at column {error.pos + 1}") from None
