"""Reads a table of files with their captions, from CSV, TSV, JSON Lines or a JSON list."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pimm.utils import fs
from pimm.utils.errors import ConfigError
from pimm.utils.text import decode_text

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
FILE_KEYS = ("file_name", "file", "filename", "path", "video", "video_path", "image", "image_path")
CAPTION_KEYS = ("caption", "prompt", "text", "description", "tags")
_DELIMITERS = ",;\t|"
_FILE_NAME = re.compile(r"[^\"]*\S\.[A-Za-z]\w{1,4}")


class Row(NamedTuple):
    """A row's place in its file, such as "line 3", and its values by key. Keys are in lower case, with underscores."""

    place: str
    values: Mapping[str, Any]


class Entry(NamedTuple):
    """A listed file, as an absolute path or a URL. `columns` are the table's others, if none of them is a caption."""

    name: str
    caption: str | None
    columns: Sequence[str] = ()


def read_listing(path: str, file_key: str | None, caption_key: str | None) -> list[Entry]:
    """The entries of a table. Its files' paths start at its folder."""
    file_keys = (_plain(file_key),) if file_key else FILE_KEYS
    try:
        return [_entry(row, path, file_keys, caption_key) for row in read_rows(path, file_keys)]
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_rows(path: str, header_keys: Sequence[str]) -> Iterator[Row]:
    """The rows of a table. The header of a CSV file is its first line with one of `header_keys`."""
    with fs.open_file(fs.as_path(path)) as file:
        text = decode_text(file.read(), "it")
    return _table_rows(text, header_keys) if path.lower().endswith((".csv", ".tsv")) else _json_rows(text)


def listed_path(name: str, table: str) -> str:
    """The absolute path or the URL of a file that `table` names."""
    name = name.strip()
    if fs.is_url(name):
        return name
    return fs.absolute(fs.as_path(fs.absolute(table)).parent / name.replace("\\", "/"))


def caption_in(record: Mapping[str, Any], caption_key: str | None) -> str | None:
    """The caption under `caption_key`, or else under the first of the usual keys that has one. Tags may be a list."""
    values = {_plain(key): value for key, value in record.items()}
    keys = [_plain(caption_key)] if caption_key else CAPTION_KEYS
    key = next((key for key in keys if values.get(key) is not None), None)
    if key is None:
        return None
    if key == "tags" and isinstance(values[key], list):
        return ", ".join(map(str, values[key]))
    if not isinstance(values[key], str):
        raise ValueError(f"is a {type(values[key]).__name__}, and must be text")
    return values[key]


def _entry(row: Row, table: str, file_keys: Sequence[str], caption_key: str | None) -> Entry:
    place, values = row
    key = next((key for key in file_keys if key in values), None)
    if key is None or not isinstance(values[key], str) or not values[key].strip():
        raise ValueError(f"{place} names no file under {' or '.join(file_keys)}. Mend it, or set file_key")
    if caption_key and _plain(caption_key) not in values:
        raise ValueError(f"{place} has no caption_key={caption_key!r}, only {', '.join(values)}")
    try:
        caption = caption_in(values, caption_key)
    except ValueError as error:
        raise ValueError(f"the caption of {place} {error}") from None
    has_caption_column = caption_key is not None or any(name in values for name in CAPTION_KEYS)
    columns = [] if has_caption_column else [name for name in values if name and name != key]
    return Entry(listed_path(values[key], table), caption, columns)


def _plain(key: str) -> str:
    """So that "File Name" is `file_name`."""
    return "_".join(key.lower().split())


class _Table:
    """The lines of a CSV file as people type them: a quote that opens no well-formed cell is part of the text."""

    def __init__(self, text: str, header_keys: Sequence[str]) -> None:
        self.lines = io.StringIO(text, newline=None).readlines()
        for number, line in enumerate(self.lines):
            for delimiter in _DELIMITERS:
                header = [_plain(cell.strip().strip('"')) for cell in line.split(delimiter)]
                if set(header) & set(header_keys):
                    self.header_line = number
                    self.delimiter = delimiter
                    self.header = header
                    return
        raise ValueError(f"no header has a column {' or '.join(header_keys)}. Name the column of files with file_key")

    def rows(self) -> Iterator[Row]:
        number = self.header_line + 1
        while number < len(self.lines):
            cells, length = self._quoted_cells(number) or (self._literal_cells(number), 1)
            if any(cell.strip() for cell in cells[len(self.header) :]):
                cells = self._with_delimiters_in_caption(number)
            if any(cell.strip() for cell in cells):
                padded = cells + [""] * len(self.header)
                yield Row(f"line {number + 1}", dict(zip(self.header, padded, strict=False)))
            number += length

    def _quoted_cells(self, number: int) -> tuple[list[str], int] | None:
        """The cells of the row that starts at this line, and its number of lines. None if its quotes do not pair up."""
        following = (self.lines[later].rstrip(" \n") + "\n" for later in range(number, len(self.lines)))
        reader = csv.reader(following, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        swallows_rows = any(self._names_a_file(later) for later in range(number + 1, number + reader.line_num))
        return None if swallows_rows else (cells, reader.line_num)

    def _names_a_file(self, number: int) -> bool:
        cells = dict(zip(self.header, self._literal_cells(number), strict=False))
        return any(_FILE_NAME.fullmatch(cell) for key, cell in cells.items() if key not in CAPTION_KEYS)

    def _literal_cells(self, number: int, most: int = 0) -> list[str]:
        cells = self.lines[number].rstrip("\n").split(self.delimiter, most - 1)
        return [_unquoted(cell.strip()) for cell in cells]

    def _with_delimiters_in_caption(self, number: int) -> list[str]:
        """A caption in the last column may hold the delimiter, as a list of tags does, with no quotes around it."""
        named = [key for key in self.header if key]
        if named[-1] not in CAPTION_KEYS:
            raise ValueError(f"line {number + 1} has more cells than the header. Put its caption in quotes")
        return self._literal_cells(number, most=self.header.index(named[-1]) + 1)


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and cell.count('"') == 2
    return cell[1:-1] if is_quoted else cell


def _table_rows(text: str, header_keys: Sequence[str]) -> Iterator[Row]:
    return _Table(text, header_keys).rows()


def _json_rows(text: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        records = ((f"record {number}", record) for number, record in enumerate(json.loads(text)))
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = ((f"line {number}", _parse(line, number)) for number, line in lines if line.strip())
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(f'{place} must be an object, such as {{"file_name": "a.mp4", "caption": "..."}}')
        yield Row(place, {_plain(key): value for key, value in record.items()})


def _parse(line: str, number: int) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON: {error.msg} at column {error.pos + 1}") from None
