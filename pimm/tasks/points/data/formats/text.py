"""Clouds as columns of text (XYZ, CSV, TXT and PTS), parsed by pandas."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from pimm.tasks.points.data.formats.base import RGB, CloudFile, Columns
from pimm.tasks.points.data.formats.las import write_new_laz
from pimm.utils.errors import import_extra
from pimm.utils.fs import AnyPath, open_file

# In the order in which they are tried. A space stands for any run of white space.
_SEPARATORS = (";", "\t", "|", ",", " ")
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
# A spreadsheet's #N/A or #DIV/0! starts no comment.
_COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]))")
_MOST_LINES_BEFORE_POINTS = 100
_LINES_PER_CHUNK = 200_000
#: The whole table, as one field.
_TABLE = "data"


@dataclass(frozen=True)
class _Dialect:
    """How a file spells its table."""

    separator: str
    decimal: str
    width: int
    #: The numbers, from 0, of the first point's line and of the line of names.
    first_line: int
    header_line: int | None
    header: list[str] | None

    def holds_point(self, line: str) -> bool:
        """False for blank lines, comments, and the count that starts each scan of a PTS file."""
        text = line.strip(f" \t\r\n\x1a{self.separator}")
        return bool(text) and not _COMMENT.match(text) and not text.isdecimal()


class TextFile(CloudFile):
    """The fields are named by a header line. Without one, the first three are `x`, `y` and `z`.

    Three further columns of whole numbers up to 255 are then the colour, and `data[6]` names any column by its place.
    A copy keeps each line's text, and appends to it.
    """

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        with _lines(self.stream()) as lines:
            self._dialect = _find_dialect(lines)
        if self._dialect is None:
            self._columns = self._empty_table()
            header = ["x", "y", "z"]
        else:
            self._columns = self._parse(self._dialect)
            header = self._dialect.header or self._usual_names()
        self._header = header
        self.names = [*header, _TABLE]

    @staticmethod
    def holds_table(path: AnyPath) -> bool:
        with _lines(open_file(path)) as lines:
            return _find_dialect(lines) is not None

    def _empty_table(self) -> list[np.ndarray]:
        with _lines(self.stream()) as lines:
            text = "".join(itertools.islice(lines, _MOST_LINES_BEFORE_POINTS)).strip()
            is_header = "\n" not in text and {"x", "y", "z"} <= set(re.findall(r"\w+", text.lower()))
            if text not in ("", "0") and not is_header:
                raise ValueError(f"none of its first {_MOST_LINES_BEFORE_POINTS} lines is a row of three numbers")
        return [np.empty(0)] * 3

    def _parse(self, dialect: _Dialect) -> list[np.ndarray]:
        pandas = import_extra("pandas", "points")
        frames = []
        with _lines(self.stream()) as lines:
            points = filter(dialect.holds_point, itertools.islice(lines, dialect.first_line, None))
            while chunk := list(itertools.islice(points, _LINES_PER_CHUNK)):
                frame = pandas.read_csv(
                    io.StringIO("".join(chunk)),
                    sep=r"\s+" if dialect.separator == " " else dialect.separator,
                    decimal=dialect.decimal,
                    header=None,
                    skipinitialspace=True,
                    low_memory=False,
                    float_precision="round_trip",
                    encoding_errors="surrogateescape",
                )
                frames.append(frame)
        table = pandas.concat(frames)
        return [table[column].to_numpy() for column in range(dialect.width)]

    def _usual_names(self) -> list[str]:
        names = ["x", "y", "z", *(f"column{place}" for place in range(3, len(self._columns)))]
        if len(names) >= 6 and all(map(_is_eight_bit, self._columns[3:6])):
            names[3:6] = RGB
        return names

    def read(self, name: str) -> np.ndarray:
        if name not in self._header:
            return np.column_stack(self._columns)
        values = self._columns[self._header.index(name)]
        if values.dtype.kind not in "biuf":
            cell = next((cell for cell in values if not _NUMBER.fullmatch(str(cell).strip())), None)
            raise ValueError(f"its column {name!r} must hold numbers in one spelling, and holds {cell or values[0]!r}")
        return values

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        if color is not None:
            columns = {**columns, **dict(zip(RGB, color.T, strict=True))}
        header = list(dict.fromkeys([*self._header, *columns]))
        with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            if self._dialect is None:
                file.write(("," if self.path.suffix.lower() == ".csv" else " ").join(header) + "\n")
            else:
                file.writelines(self._copied_lines(self._dialect, header, columns))

    def _copied_lines(self, dialect: _Dialect, header: list[str], columns: Columns) -> Iterator[str]:
        places = [header.index(name) for name in columns]
        rows = _spelled(columns, dialect.decimal)
        with _lines(self.stream()) as lines:
            for number, line in enumerate(lines):
                text = line.rstrip("\r\n")
                ending = line[len(text) :] or "\n"
                if number == dialect.first_line and dialect.header is None:
                    yield _join(header, dialect.separator) + ending
                if number == dialect.header_line:
                    added = header[dialect.width :]
                    yield dialect.separator.join([text.rstrip(f" {dialect.separator}"), *added]) + ending
                elif number >= dialect.first_line and dialect.holds_point(line):
                    cells = _split(text, dialect.separator)[: dialect.width]
                    cells += [""] * (len(header) - len(cells))
                    for place, cell in zip(places, next(rows), strict=True):
                        cells[place] = cell
                    yield _join(cells, dialect.separator) + ending
                else:
                    yield line


class PtsFile(TextFile):
    """Leica's PTS: x, y and z, then the intensity and the colour if there are any.

    Its readers take no further column, so the copy is a LAZ file.
    """

    def _usual_names(self) -> list[str]:
        if len(self._columns) == 6:
            return super()._usual_names()
        names = ["x", "y", "z", "intensity", *(f"column{place}" for place in range(4, len(self._columns)))]
        if len(names) >= 7:
            names[4:7] = RGB
        return names[: len(self._columns)]

    def largest_code(self, name: str) -> int | None:
        return 255 if name == "classification" else None

    @classmethod
    def copy_name(cls, name: str) -> str:
        return f"{Path(name).stem}.laz"

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        fields = {name.lower(): self.read(name) for name in self._header} | dict(columns)
        if color is not None:
            fields |= dict(zip(RGB, color.T, strict=True))
        write_new_laz(path, fields)


def _lines(stream: BinaryIO) -> TextIO:
    """Bytes that are not UTF-8 can only be in names and comments, and are copied as they are."""
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline="")


def _find_dialect(lines: TextIO) -> _Dialect | None:
    """From the first line that holds three numbers, and the lines before it."""
    head = [line.strip("\r\n") for line in itertools.islice(lines, 2 * _MOST_LINES_BEFORE_POINTS)]
    for number, line in enumerate(head[:_MOST_LINES_BEFORE_POINTS]):
        separator = next((separator for separator in _SEPARATORS if _is_row(line, separator)), None)
        if separator is None:
            continue
        rows = [_split(line, separator) for line in head[number:] if _is_row(line, separator)]
        has_commas = any(_DECIMAL_COMMA.fullmatch(cell.strip()) for cells in rows for cell in cells)
        decimal = "," if has_commas else "."
        width = max(len(_without_trailing_blanks(cells)) for cells in rows)
        header_line, header = _find_header(head[:number], separator, width, len(rows[0]))
        return _Dialect(separator, decimal, len(header) if header else width, number, header_line, header)
    return None


def _find_header(lines: list[str], separator: str, width: int, cells: int) -> tuple[int | None, list[str] | None]:
    """The number and the names of the last line that names x, y and z, or else of the last with a name a column.

    The first point fills `width` of its `cells`.
    """
    candidates = []
    for number in reversed(range(len(lines))):
        names = [name.strip() for name in _split(lines[number].lstrip("#/ "), separator)]
        candidates.append((number, _without_trailing_blanks(names)))
    for number, names in candidates:
        if width <= len(names) <= cells and {"x", "y", "z"} <= {name.lower() for name in names}:
            return number, names
    for number, names in candidates:
        if len(names) == width and not lines[number].startswith("#"):
            return number, names
    return None, None


def _is_row(line: str, separator: str) -> bool:
    if _COMMENT.match(line):
        return False
    cells = [cell.strip() for cell in _split(line, separator)]
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    # "1,5 2,5 3,5" has decimal commas, and a title with a date in it is no point.
    is_cut_wrongly = separator == "," and any(re.fullmatch(r"\d+\s+-?\d[-\d\s]*", cell) for cell in cells)
    return numbers >= 3 and 2 * numbers > len(_without_trailing_blanks(cells)) - cells.count("") and not is_cut_wrongly


def _split(line: str, separator: str) -> list[str]:
    if '"' in line:
        return next(csv.reader([line.strip()], delimiter=separator, skipinitialspace=True))
    return line.split() if separator == " " else line.split(separator)


def _join(cells: list[str], separator: str) -> str:
    line = separator.join(cells)
    if '"' not in line and line.count(separator) == len(cells) - 1:
        return line
    quoted = io.StringIO()
    csv.writer(quoted, delimiter=separator, lineterminator="").writerow(cells)
    return quoted.getvalue()


def _without_trailing_blanks(cells: list[str]) -> list[str]:
    filled = [place for place, cell in enumerate(cells) if cell.strip()]
    return cells[: filled[-1] + 1] if filled else []


def _spelled(columns: Columns, decimal: str) -> Iterator[tuple[str, ...]]:
    """The columns' values as text, row by row."""
    size = len(next(iter(columns.values())))
    for start in range(0, size, _LINES_PER_CHUNK):
        chunks = [values[start : start + _LINES_PER_CHUNK] for values in columns.values()]
        texts = [np.char.mod("%.3f" if chunk.dtype.kind == "f" else "%d", chunk) for chunk in chunks]
        yield from zip(*(np.char.replace(text, ".", decimal).tolist() for text in texts), strict=True)


def _is_eight_bit(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iuf":
        return False
    return bool(np.all((values >= 0) & (values <= 255) & (values == np.round(values))) and values.max() > 1)
