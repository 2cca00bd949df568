"""Turns a sample of any kind into what the eye can judge: marked text, pictures, and a line for each other field."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from pimm.datasets.multimodal.collator import TokenCollator, is_token_dict
from pimm.datasets.multimodal.samples import ImageTextSample
from pimm.datasets.points.drawing import class_colors, draw_cloud
from pimm.utils.images import to_rgb
from pimm.writers.media import to_array

_SIDE, _LEAST_SIDE, _MOST_PICTURES, _MOST_VALUES = 300, 96, 8, 8
_CHANNELS = (1, 3)
_TOKEN_FIELDS = ("tokens", "labels", "loss_mask", "input_ids", "attention_mask")


@dataclass
class View:
    """`text` has stretches, each with whether it is supervised. `pictures` has rows of uint8 (H, W, 3) by caption."""

    sizes: list[str] = field(default_factory=list)
    text: list[tuple[str, bool]] = field(default_factory=list)
    pictures: dict[str, list[np.ndarray]] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)


def view_of(sample: Any, collate: Any, ignore_index: int = -1, is_collated: bool = False) -> View:
    """`collate` encodes a raw text sample, and lends its tokenizer. `ignore_index` marks unlabelled points."""
    view = View()
    if isinstance(collate, TokenCollator) and not is_collated:
        sample = collate.prepare(sample)
    fields = dict(_fields(sample))
    if isinstance(sample, ImageTextSample) or is_token_dict(sample):
        _add_text(view, {key: fields.pop(key) for key in _TOKEN_FIELDS if key in fields}, collate)
        fields = {name: own for name, own in fields.items() if name not in ("image_tokens", "images_end")}
    if "coord" in fields or "grid_coord" in fields:
        _add_cloud(view, fields, ignore_index)
    for name, value in fields.items():
        if frames := _frames(name, value):
            shown = np.unique(np.linspace(0, len(frames) - 1, _MOST_PICTURES).round().astype(int))
            view.pictures[name] = [_resized(frames[place]) for place in shown]
            count = f"{len(frames)} of " if len(frames) > 1 else ""
            view.sizes.append(f"{name.rpartition('.')[2]}: {count}{frames[0].shape[1]}×{frames[0].shape[0]}")
        view.fields[name] = _described(value)
    if not view.sizes:
        view.sizes = [f"{name}: {tuple(own.shape)}" for name, own in fields.items() if getattr(own, "ndim", 0)][:3]
    return view


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves that hold anything, by dotted name."""
    if dataclasses.is_dataclass(value):
        value = {own.name: getattr(value, own.name) for own in dataclasses.fields(value)}
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, own in value.items():
            if not str(key).startswith("__"):
                yield from _fields(own, f"{name}.{key}" if name else str(key))
    elif value is not None and 0 not in getattr(value, "shape", ()) and not (isinstance(value, list) and not value):
        yield name or "sample", value


def _add_text(view: View, rows: dict[str, Any], collate: Any) -> None:
    encoded = TokenCollator().prepare({key: torch.as_tensor(row).flatten() for key, row in rows.items()})
    tokens = encoded.tokens.tolist()
    supervised = [False, *(encoded.loss_mask > 0).tolist()]  # The label at a position is the next token.
    view.sizes.append(f"{len(tokens):,} tokens, {sum(supervised):,} supervised")
    if supervised[-1]:  # The last one, such as the stop token, stands only among the labels.
        tokens.append(int(encoded.labels[-1]))
    tokenizer = getattr(collate, "tokenizer", None)
    for (is_image, is_supervised), run in itertools.groupby(
        zip(tokens, supervised, strict=False), lambda pair: (pair[0] < 0, pair[1])
    ):
        ids = [token for token, _ in run]
        if is_image:
            view.text.append(("<image>" * len(ids), False))
        else:
            view.text.append((_decoded(ids, tokenizer), is_supervised))


def _decoded(ids: list[int], tokenizer: Any) -> str:
    """A long run of one token, such as an image's, is written once with its count."""
    decode = getattr(tokenizer, "decode", lambda own: "".join(f"{token} " for token in own))
    text, pending = "", []
    for token, repeats in itertools.groupby(ids):
        pending += [token] * (count := len(list(repeats)))
        if count > _MOST_VALUES:
            text, pending = f"{text}{decode(pending[: 1 - count])}×{count}", []
    return text + decode(pending)


def _add_cloud(view: View, fields: dict[str, Any], ignore_index: int) -> None:
    coord = to_array(fields.get("coord", fields.get("grid_coord"))).astype(np.float64)
    if coord.ndim != 2 or coord.shape[1] < 2:
        return
    view.sizes.append(f"{len(coord):,} points")
    coord = np.nan_to_num(np.pad(coord, [(0, 0), (0, 1)])[:, :3])
    per_point = {key: to_array(own) for key, own in fields.items() if np.shape(own)[:1] == (len(coord),)}
    colors = {}
    if "segment" in per_point:
        labels = per_point["segment"].reshape(len(coord), -1)[:, 0].astype(np.int64)
        colors["segment"] = class_colors(np.where(labels == ignore_index, -1, labels))
    for key in per_point.keys() & {"color", "feat"}:
        colors[key] = _to_bytes(np.resize(per_point[key].reshape(len(coord), -1).T, (3, len(coord))).T)
    for key, own in sorted(colors.items() or [("height", _to_bytes(coord[:, [2, 2, 2]]) // 2)], reverse=True):
        view.pictures[f"points by {key}"] = [draw_cloud(coord, own, _SIDE)]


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
    if array.shape[0] in _CHANNELS and "video" in name:
        array = array.transpose(1, 2, 3, 0)
    elif array.shape[1] in _CHANNELS:
        array = array.transpose(0, 2, 3, 1)
    elif array.shape[3] not in _CHANNELS:
        array = array.transpose(1, 2, 3, 0)
    if array.shape[3] not in _CHANNELS:
        return []
    return list(np.broadcast_to(_to_bytes(array), (*array.shape[:3], 3)))


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """From the first usual range that holds them, or else from their own."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    least, most = values.min(), values.max()
    usual = ((low, high) for low, high in ((0, 1), (-1, 1)) if low <= least and most <= high)
    low, high = next(usual, (least, most))
    return ((values - low) / ((high - low) or 1) * 255).round().astype(np.uint8)


def _resized(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(pixels))
    zoom = -(-_LEAST_SIDE // max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    image.thumbnail((_SIDE, _SIDE))
    return np.asarray(image)


def _described(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"{value.mode} image, {value.width}×{value.height}"
    if not isinstance(value, np.ndarray | torch.Tensor):
        return str(value)
    array, kind = to_array(value), f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if array.size <= _MOST_VALUES or array.dtype.kind not in "fiub":
        return f"{kind}: {np.array2string(array.ravel(), precision=4, threshold=_MOST_VALUES, separator=', ')}"
    finite = array[np.isfinite(array)].astype(np.float64)
    faults = f", {array.size - finite.size:,} not finite" if finite.size < array.size else ""
    return kind + (f" from {finite.min():.4g} to {finite.max():.4g}" if finite.size else "") + faults
