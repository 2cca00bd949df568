"""What every format offers: named fields with one row per point, and a copy of the file with more of them."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pimm.tasks.points.data.units import Frame
from pimm.utils.fs import AnyPath, open_file

Columns = Mapping[str, np.ndarray]

RGB = ("red", "green", "blue")


class CloudFile:
    """One open file. `names` lists its fields."""

    names: Sequence[str]

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._content: bytes | None = None
        if not isinstance(path, Path):
            # Fetched first, since a C library would hide an outage behind an error of its own.
            with open_file(path) as file:
                self._content = file.read()

    def stream(self) -> BinaryIO:
        """The file's bytes, from the start."""
        if self._content is None:
            return open_file(self.path)
        return io.BytesIO(self._content)

    def read(self, name: str) -> np.ndarray:
        """One field, in the type that the file gives it."""
        raise NotImplementedError

    def withheld(self) -> np.ndarray | None:
        """Which points the file marks as deleted or invalid, if its format has such a mark."""
        return None

    def frame(self) -> Frame | None:
        """The units of the coordinates, if the file states them."""
        return None

    def has_asprs_codes(self, name: str) -> bool:
        """Whether the LAS standard defines the codes in this field."""
        return False

    def largest_code(self, name: str) -> int | None:
        """The largest value that `write` can put in this field, if the format sets a limit."""
        return None

    @classmethod
    def copy_name(cls, name: str) -> str:
        """The name for what `write` makes of a file with this name."""
        return name

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        """Write a copy in which `columns` are added or replaced, and the colours too if `color` (N, 3) is given."""
        raise NotImplementedError


def with_columns(table: np.ndarray, columns: Columns) -> np.ndarray:
    """A copy of a structured array with `columns` added or replaced. A field keeps its type if the values fit it."""
    merged = {name: table[name] for name in table.dtype.names or ()}
    for name, values in columns.items():
        merged[name] = in_type_of(merged[name], values) if name in merged else values
    result = np.empty(len(table), [(name, values.dtype, values.shape[1:]) for name, values in merged.items()])
    for name, values in merged.items():
        result[name] = values
    return result


def in_type_of(stored: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`values` in the type of `stored`, unless that would change one of them."""
    converted = values.astype(stored.dtype)
    return converted if np.array_equal(converted, values) else values


def pack_colors(color: np.ndarray) -> np.ndarray:
    """uint8 (N, 3) as one opaque 0xAARRGGBB word a point, as PCL stores colour."""
    red, green, blue = color.T.astype(np.uint32)
    return np.uint32(0xFF000000) | red << 16 | green << 8 | blue


def unpack_colors(words: np.ndarray) -> np.ndarray:
    """uint8 (N, 3) from 0xAARRGGBB words. PCL keeps their bits in a float, or in a text file their value."""
    if words.dtype.kind == "f" and _are_whole(words):
        bits = words.astype(np.int64)
    elif words.dtype.kind == "f":
        bits = words.astype(np.float32).view(np.uint32)
    else:
        bits = words
    return np.stack([bits >> 16 & 255, bits >> 8 & 255, bits & 255], axis=1).astype(np.uint8)


def _are_whole(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all((values >= 0) & (values <= 2**32) & (values == np.round(values))))
