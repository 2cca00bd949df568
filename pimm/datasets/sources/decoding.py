"""Turns the bytes of a file or of a tar member into a value, within limits, and without running code."""

import codecs
import io
import json
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError
from pimm.utils.images import to_rgb

_IMAGE_EXTENSIONS = frozenset(
    ("jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "jp2", "img", "image")
    + ("ppm", "pgm", "pbm", "pnm")
)
# Recognised by content, whatever the extension says. Pillow knows more, some of which start other programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_PICKLE_EXTENSIONS = frozenset(("pkl", "pickle", "pyd", "pth", "pt"))
# JPEG segments: baseline and progressive frames; JFIF, quantisation, Huffman, restart and comment; the start of pixels.
_FRAMES, _TABLES, _SCAN = (0xFFC0, 0xFFC2), (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE), 0xFFDA
_SEGMENT = struct.Struct(">HHBHHB")
_ESCAPE = re.compile(r"\\.", re.DOTALL)


@dataclass(frozen=True)
class Limits:
    """Input past these is refused before memory or time is spent on it."""

    max_member_bytes: int = 2**30
    max_pixels: int = 150_000_000
    max_json_depth: int = 200

    @classmethod
    def from_config(cls, value: Any) -> "Limits":
        if isinstance(value, Limits):
            return value
        if not isinstance(value, Mapping | None):
            raise ConfigError(f"limits={value!r} must be a dict, such as dict(max_pixels=10**7).")
        problems = argument_problems(cls, value or {})
        problems = problems or [
            f"{key}={limit} must be at least 1." for key, limit in (value or {}).items() if limit < 1
        ]
        if problems:
            raise ConfigError(f"limits: {problems[0]}")
        return cls(**value or {})

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise ValueError(f"the image is {width} x {height}, above limits.max_pixels={self.max_pixels}")

    def check_size(self, size: int, what: str) -> None:
        if size > self.max_member_bytes:
            raise ValueError(f"{what} has {size} bytes, above limits.max_member_bytes={self.max_member_bytes}")


def decode_part(part: str, data: bytes, limits: Limits, allow_pickle: bool = False) -> Any:
    """Decode by the last extension of `part`. Unknown ones stay bytes, and so do pickles unless allowed."""
    extension = part.rpartition(".")[2]
    if extension in _IMAGE_EXTENSIONS:
        return decode_image(data, limits)
    if extension in ("txt", "text"):
        return decode_text(data).replace("\r\n", "\n")
    if extension == "json":
        return decode_json(decode_text(data), limits)
    if extension == "cls":
        return int(decode_text(data))
    if extension == "npy":
        return _decode_array(data, allow_pickle)
    if extension == "npz":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.check_size(sum(entry.file_size for entry in archive.infolist()), "unpacked, it")
            return {n.removesuffix(".npy"): _decode_array(archive.read(n), allow_pickle) for n in archive.namelist()}
    if allow_pickle and extension in ("pth", "pt"):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    return pickle.loads(data) if allow_pickle and is_pickle(part) else data


def is_pickle(part: str) -> bool:
    return part.rpartition(".")[2] in _PICKLE_EXTENSIONS


def _decode_array(data: bytes, allow_pickle: bool) -> np.ndarray:
    file, npy = io.BytesIO(data), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if not dtype.hasobject and np.prod(shape, dtype=object) * dtype.itemsize > len(data):
        raise ValueError(f"its header promises shape {shape}, which {len(data)} bytes cannot hold")
    return npy.read_array(io.BytesIO(data), allow_pickle=allow_pickle)


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, as Windows tools write them, if text that begins with these bytes is in one."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def decode_text(data: bytes) -> str:
    try:
        return data.decode() if data.isascii() else data.decode(wide_encoding(data) or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        place = f"byte {error.start}" if line == 1 else f"line {line}"
        raise ValueError(f"the text is not UTF-8 at {place}. Save it as UTF-8") from None


def decode_json(text: str, limits: Limits) -> Any:
    if len(text) > limits.max_json_depth and text.count("[") + text.count("{") > limits.max_json_depth:
        outside_strings = "".join(_ESCAPE.sub("", text).split('"')[::2]).encode(errors="replace")
        brackets = outside_strings.translate(None, bytes(set(range(256)) - set(b"[]{}")))
        opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
        if np.cumsum(np.where(opens, 1, -1)).max(initial=0) > limits.max_json_depth:
            raise ValueError(f"the JSON is nested deeper than limits.max_json_depth={limits.max_json_depth}")
    return json.loads(text)


def decode_image(data: bytes, limits: Limits) -> Any:
    """An upright RGB PIL image, fully decoded, so that damage shows here."""
    from PIL import Image

    if size := _plain_jpeg_size(data):
        limits.check_pixels(*size)
        with suppress(ValueError, OSError):  # Damaged. The usual way says how.
            return Image.frombytes("RGB", size, data, "jpeg", "RGB", "")
    image = _open_image(data)
    limits.check_pixels(*image.size)
    image.load()
    return to_rgb(image)


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Width and height of a colour JPEG without metadata, as most in shards are. It can go straight to the decoder.

    On a small image, Pillow's own reading of the header costs half as much as the pixels do.
    """
    size, at = None, 2
    with suppress(struct.error):
        while data.startswith(b"\xff\xd8"):
            marker, length, bits, height, width, channels = _SEGMENT.unpack_from(data, at)
            if marker in _FRAMES and (bits, channels) == (8, 3) and width and height and size is None:
                size = width, height
            elif marker not in _TABLES:
                return size if marker == _SCAN else None
            at += 2 + length
    return None


def _open_image(data: bytes) -> Any:
    from PIL import Image
    from PIL.JpegImagePlugin import JpegImageFile

    if data.startswith(b"\xff\xd8\xff"):
        with suppress(SyntaxError):
            return JpegImageFile(io.BytesIO(data))  # Skips the search for a format.
    try:
        return Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS[:2])
    except Image.UnidentifiedImageError:
        Image.init()  # Loads every plug-in, which the two usual formats need not wait for.
    try:
        return Image.open(io.BytesIO(data), formats=[name for name in _IMAGE_FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is no image in any of the formats {', '.join(_IMAGE_FORMATS)}") from None
