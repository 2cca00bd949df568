"""Reads a list of files with their captions, from CSV, JSON Lines or a JSON list."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pimm.utils import fs
from pimm.utils.errors import ConfigError
from pimm.utils.text import decode_text

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
_FILE_KEYS = ("file_name", "file", "filename", "path", "video", "video_path", "image", "image_path")
CAPTION_KEYS = ("caption", "prompt", "text")

Row = tuple[str, Mapping[str, Any]]  # Its place in the file, and its values by `_plain` key.


def read_listing(path: str, file_key: str | None, caption_key: str | None) -> Iterator[tuple[str, str | None]]:
    """Each listed file, as an absolute path or a URL, and its caption if it has one."""
    file_keys = (_plain(file_key),) if file_key else _FILE_KEYS
    caption_keys = (_plain(caption_key),) if caption_key else CAPTION_KEYS
    folder = fs.as_path(fs.absolute(path)).parent
    try:
        with fs.open_file(fs.as_path(path)) as file:
            text = decode_text(file.read(), "it")
        is_table = path.lower().endswith((".csv", ".tsv"))
        for place, row in _table_rows(text, file_keys) if is_table else _json_rows(text):
            name, caption = (next((row[key] for key in keys if key in row), None) for keys in (file_keys, caption_keys))
            if not isinstance(name, str) or not name.strip():
                raise ValueError(f"{place} names no file under {' or '.join(file_keys)}. Mend it, or set file_key")
            if not isinstance(caption, str | None):
                raise ValueError(f"the caption of {place} is a {type(caption).__name__}, and must be text")
            if caption_key and caption_keys[0] not in row:
                raise ValueError(f"{place} has no caption_key={caption_key!r}, only {', '.join(row)}")
            name = name.strip()
            yield name if fs.is_url(name) else fs.absolute(folder / name), caption
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _plain(key: str) -> str:
    """So that "File Name" is `file_name`."""
    return "_".join(key.lower().split())


def _table_rows(text: str, file_keys: Sequence[str]) -> Iterator[Row]:
    """The header is the first row with a column of files, and the delimiter is the one that shows that column."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        headers = ([_plain(cell) for cell in cells] for cells in reader)
        if (header := next((own for own in headers if set(own) & set(file_keys)), None)) is None:
            continue
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"line {reader.line_num} has more cells than the header. Put its caption in quotes")
            if any(cell.strip() for cell in cells):
                yield f"line {reader.line_num}", dict(zip(header, cells + [""] * len(header), strict=False))
        return
    raise ValueError(f"no header has a column {' or '.join(file_keys)}. Name the column of files with file_key")


def _json_rows(text: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        records = ((f"record {number}", record) for number, record in enumerate(json.loads(text)))
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = ((f"line {number}", _parse(line, number)) for number, line in lines if line.strip())
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(f'{place} must be an object, such as {{"file_name": "a.mp4", "caption": "..."}}')
        yield place, {_plain(key): value for key, value in record.items()}


def _parse(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON: {error.msg} at column {error.pos + 1}") from None
