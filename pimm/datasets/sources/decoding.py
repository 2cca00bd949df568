"""Turns the bytes of a file or of a tar member into a value, within limits, and without running code."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch

from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError
from pimm.utils.images import to_rgb, upright_size
from pimm.utils.text import decode_text

IMAGE_EXTENSIONS = frozenset(
    ("jpg", "jpeg", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "jp2", "img", "image")
    + ("ppm", "pgm", "pbm", "pnm")
)
# Recognised by content, whatever the extension says. Pillow knows more, some of which start other programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_PICKLE_EXTENSIONS = frozenset(("pkl", "pickle", "pyd", "pth", "pt"))
_ESCAPE = re.compile(r"\\.", re.DOTALL)

_sizes_only = ContextVar("sizes_only", default=False)


@dataclass(frozen=True)
class Limits:
    """The largest input that is read. Anything past it is refused before memory or time is spent on it."""

    max_member_bytes: int = 2**30
    max_pixels: int = 150_000_000
    max_json_depth: int = 200
    max_record_bytes: int = 2**27
    max_text_characters: int = 2_000_000

    @classmethod
    def from_config(cls, value: "Limits | Mapping[str, int] | None") -> "Limits":
        if value is None:
            return cls()
        if isinstance(value, Limits):
            return value
        if not isinstance(value, Mapping):
            raise ConfigError(f"limits={value!r} must be a dict, such as dict(max_pixels=10**7).")
        if problems := argument_problems(cls, value):
            raise ConfigError(f"limits: {problems[0]}")
        for key, limit in value.items():
            if limit < 1:
                raise ConfigError(f"limits: {key}={limit} must be at least 1.")
        return cls(**value)

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise ValueError(f"the image is {width} x {height}, above limits.max_pixels={self.max_pixels}")

    def check_size(self, size: int, what: str) -> None:
        if size > self.max_member_bytes:
            raise ValueError(f"{what} has {size} bytes, above limits.max_member_bytes={self.max_member_bytes}")

    def check_record_size(self, size: int) -> None:
        self.check_size(size, "the record")
        if size > self.max_record_bytes:
            raise ValueError(f"the record has {size} bytes, above limits.max_record_bytes={self.max_record_bytes}")

    def check_text(self, sample: object) -> None:
        """Tokenising takes some hundred bytes for each character, so a sample's text has a limit of its own."""
        if (size := _characters(sample)) > self.max_text_characters:
            raise ValueError(
                f"it has {size} characters of text, above limits.max_text_characters={self.max_text_characters}"
            )


def _characters(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_characters, value)) if isinstance(value, list) else 0


def decode_part(part: str, data: bytes, limits: Limits, allow_pickle: bool = False) -> Any:
    """Decode by the last extension of `part`. Unknown ones stay bytes, and so do pickles unless allowed."""
    extension = part.rpartition(".")[2]
    if extension in IMAGE_EXTENSIONS:
        return decode_image(data, limits)
    if extension in ("txt", "text", "json"):
        limits.check_record_size(len(data))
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
    if allow_pickle and is_pickle(part):
        return pickle.loads(data)
    return data


def is_pickle(part: str) -> bool:
    return part.rpartition(".")[2] in _PICKLE_EXTENSIONS


def _decode_array(data: bytes, allow_pickle: bool) -> np.ndarray:
    file = io.BytesIO(data)
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if not dtype.hasobject and np.prod(shape, dtype=object) * dtype.itemsize > len(data):
        raise ValueError(f"its header promises shape {shape}, which {len(data)} bytes cannot hold")
    array = npy.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
    return array.astype(array.dtype.newbyteorder("="), copy=False)  # torch has no other byte order.


def decode_json(text: str, limits: Limits) -> Any:
    """`json.loads`, after a check of the depth, since deep nesting would exhaust the parser's stack."""
    if len(text) > limits.max_json_depth and text.count("[") + text.count("{") > limits.max_json_depth:
        outside_strings = "".join(_ESCAPE.sub("", text).split('"')[::2]).encode(errors="replace")
        brackets = outside_strings.translate(None, bytes(set(range(256)) - set(b"[]{}")))
        opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
        if np.cumsum(np.where(opens, 1, -1)).max(initial=0) > limits.max_json_depth:
            raise ValueError(f"the JSON is nested deeper than limits.max_json_depth={limits.max_json_depth}")
    return json.loads(text)


@contextmanager
def image_sizes_only() -> Iterator[None]:
    """Within the block, `decode_image` reads an image's header alone, and returns its `ImageSize`."""
    token = _sizes_only.set(True)
    try:
        yield
    finally:
        _sizes_only.reset(token)


def decode_image(data: bytes, limits: Limits) -> Any:
    """An upright RGB PIL image, fully decoded, so that damage shows here."""
    from PIL import Image

    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _IMAGE_FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is no image in any of the formats {', '.join(_IMAGE_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} Pillow refuses it whatever limits.max_pixels={limits.max_pixels} says") from None
    limits.check_pixels(*image.size)
    return upright_size(image) if _sizes_only.get() else to_rgb(image)
