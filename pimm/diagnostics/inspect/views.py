"""Turns a sample of any kind into what the eye can judge: marked text, pictures, and a line for each other field."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from pimm.utils.images import to_rgb
from pimm.utils.registry import Registry
from pimm.writers.media import to_array

_SIDE = 300
_LEAST_SIDE = 96
_MOST_PICTURES = 8
_MOST_VALUES = 8
_CHANNELS = (1, 3)

#: Functions of (`View`, `ViewedSample`). Each adds what it can show of a sample, and leaves other samples alone.
VIEWS = Registry("views")


@dataclass
class View:
    """`text` has stretches, each with whether it is supervised. `pictures` has rows of uint8 (H, W, 3) by caption."""

    sizes: list[str] = field(default_factory=list)
    text: list[tuple[str, bool]] = field(default_factory=list)
    pictures: dict[str, list[np.ndarray]] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)


@dataclass
class ViewedSample:
    """A sample with its leaves by dotted name. A view takes out of `fields` those that need no line of their own."""

    content: Any
    fields: dict[str, Any]
    collate: Any
    ignore_index: int


def view_of(sample: Any, collate: Any, ignore_index: int = -1, is_collated: bool = False) -> View:
    """`collate` encodes a raw text sample, and lends its tokenizer. `ignore_index` marks unlabelled points."""
    view = View()
    if hasattr(collate, "prepare") and not is_collated:
        sample = collate.prepare(sample)
    fields = dict(_fields(sample))
    for add_to_view in VIEWS.module_dict.values():
        add_to_view(view, ViewedSample(sample, fields, collate, ignore_index))
    for name, value in fields.items():
        if frames := _frames(name, value):
            shown = np.unique(np.linspace(0, len(frames) - 1, _MOST_PICTURES).round().astype(int))
            view.pictures[name] = [_resized(frames[place]) for place in shown]
            count = f"{len(frames)} of " if len(frames) > 1 else ""
            view.sizes.append(f"{name.rpartition('.')[2]}: {count}{frames[0].shape[1]}×{frames[0].shape[0]}")
        view.fields[name] = _described(value)
    if not view.sizes:
        view.sizes = [f"{name}: {tuple(value.shape)}" for name, value in fields.items() if getattr(value, "ndim", 0)][
            :3
        ]
    return view


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves that hold anything, by dotted name."""
    if dataclasses.is_dataclass(value):
        value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if not str(key).startswith("__"):
                yield from _fields(inner, f"{name}.{key}" if name else str(key))
    elif value is not None and 0 not in getattr(value, "shape", ()) and not (isinstance(value, list) and not value):
        yield name or "sample", value


def _frames(name: str, value: Any) -> list[np.ndarray]:
    """uint8 (H, W, 3) pictures, if `value` is an image, tiles (N, C, H, W) or a clip (C, T, H, W)."""
    if isinstance(value, Image.Image):
        return [np.asarray(to_rgb(value))]
    if not isinstance(value, np.ndarray | torch.Tensor) or value.ndim < 2 or re.search("mask|latent|embed", name):
        return []
    array = to_array(value)
    while array.ndim > 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and "image" in name and "." not in name:
        array = array[None]
    if array.ndim == 3:
        array = array[None]
    if array.ndim != 4 or array.dtype.kind not in "fiu":
        return []
    array = _channels_last(array, is_clip="video" in name)
    if array.shape[3] not in _CHANNELS:
        return []
    return list(np.broadcast_to(to_bytes(array), (*array.shape[:3], 3)))


def _channels_last(array: np.ndarray, is_clip: bool) -> np.ndarray:
    """(N, H, W, C), from that, from tiles (N, C, H, W) or from a clip (C, T, H, W)."""
    if is_clip and array.shape[0] in _CHANNELS:
        return np.moveaxis(array, 0, -1)
    if array.shape[1] in _CHANNELS:
        return np.moveaxis(array, 1, -1)
    if array.shape[3] in _CHANNELS:
        return array
    return np.moveaxis(array, 0, -1)


def to_bytes(values: np.ndarray) -> np.ndarray:
    """From the first usual range that holds them, or else from their own."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    least = values.min()
    most = values.max()
    usual = ((low, high) for low, high in ((0, 1), (-1, 1)) if low <= least and most <= high)
    low, high = next(usual, (least, most))
    return ((values - low) / ((high - low) or 1) * 255).round().astype(np.uint8)


def _resized(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(pixels))
    zoom = math.ceil(_LEAST_SIDE / max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((_SIDE, _SIDE))
    return np.asarray(image)


def _described(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"{value.mode} image, {value.width}×{value.height}"
    if not isinstance(value, np.ndarray | torch.Tensor):
        return str(value)
    array = to_array(value)
    kind = f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if array.size <= _MOST_VALUES or array.dtype.kind not in "fiub":
        return f"{kind}: {np.array2string(array.ravel(), precision=4, threshold=_MOST_VALUES, separator=', ')}"
    finite = array[np.isfinite(array)].astype(np.float64)
    faults = f", {array.size - finite.size:,} not finite" if finite.size < array.size else ""
    return kind + (f" from {finite.min():.4g} to {finite.max():.4g}" if finite.size else "") + faults
