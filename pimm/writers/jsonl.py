"""`metrics.jsonl`: one strict JSON object per step."""

import json
import math
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from pimm.writers.records import Row, Sink

FILE = "metrics.jsonl"


@lru_cache(maxsize=256)
def _template(tags: tuple[str, ...]) -> str:
    """Sorted, because the order in which tags reach a row depends on when the ranks met."""
    names = [json.dumps(tag).replace("{", "{{").replace("}", "}}") for tag in tags]
    fields = sorted(f", {name}: {{{place}}}" for place, name in enumerate(names, 1))
    return '{{"step": {0}' + "".join(fields) + "}}\n"


def _line(row: Row) -> str:
    values = row.values | row.aside if row.aside else row.values
    numbers: Any = values.values()
    if not math.isfinite(sum(numbers)):
        numbers = [number if math.isfinite(number) else "null" for number in numbers]
    return _template(tuple(values)).format(row.step, *numbers)


class JsonlSink(Sink):
    name = FILE

    def __init__(self, folder: Path) -> None:
        self.file = open(folder / FILE, "ab")  # noqa: SIM115

    def write_rows(self, rows: list[Row]) -> None:
        self.file.write("".join(map(_line, rows)).encode())
        self.file.flush()

    def mark(self) -> dict[str, Any]:
        os.fsync(self.file.fileno())
        return {}

    def close(self, failed: bool = False) -> None:
        self.file.close()


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """(offset, line) from the last line to the first."""
    position = file.seek(0, os.SEEK_END)
    rest = b""
    while position:
        size = min(position, 2**16)
        position = file.seek(position - size)
        lines = (file.read(size) + rest).splitlines(keepends=True)
        rest = lines.pop(0) if position else b""
        offset = position + len(rest) + sum(map(len, lines))
        for line in reversed(lines):
            offset -= len(line)
            yield offset, line


def cut_rows(folder: Path, step: int) -> int:
    """Remove the rows from `step` on, and a torn last line. Reads only those. Returns how many lay beyond `step`."""
    if not (folder / FILE).exists():
        return 0
    with open(folder / FILE, "r+b") as file:
        end = later = 0
        for offset, line in _lines_backwards(file):
            try:
                if (logged := json.loads(line)["step"]) < step and line.endswith(b"\n"):
                    end = offset + len(line)
                    break
                later += logged > step
            except (ValueError, KeyError, TypeError):
                continue
        file.truncate(end)
    return later
