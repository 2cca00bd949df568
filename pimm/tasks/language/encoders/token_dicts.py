"""Brings what a user's own dataset returns into the form of an `ImageTextSample`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from pimm.tasks.language.encoders.samples import ImageTextSample, no_images

Encoded = TypeVar("Encoded", bound=ImageTextSample)

_KNOWN_KEYS = ("tokens", "input_ids", "labels", "loss_mask", "attention_mask", "images", "num_image_tiles", "__key__")


def is_token_dict(sample: object) -> bool:
    return isinstance(sample, Mapping) and ("tokens" in sample or "input_ids" in sample)


def from_token_dict(sample: Mapping[str, Any], media_token_index: int, ignore_index: int) -> ImageTextSample:
    """From `tokens` with shifted `labels`, or from `input_ids` with `labels` not yet shifted."""
    tokens = torch.as_tensor(sample["tokens" if "tokens" in sample else "input_ids"], dtype=torch.int64)
    labels = torch.as_tensor(sample.get("labels", tokens), dtype=torch.int64)
    weights = torch.as_tensor(sample["loss_mask"]).float() if "loss_mask" in sample else torch.ones(labels.shape)
    if tokens.ndim != 1 or not len(tokens) or not tokens.shape == labels.shape == weights.shape:
        shapes = [tuple(values.shape) for values in (tokens, labels, weights)]
        raise ValueError(f"Tokens, labels and loss mask must be flat, equally long and not empty, not {shapes}.")
    if sample.get("attention_mask") is not None:
        is_real = torch.as_tensor(sample["attention_mask"]).bool()
        tokens = tokens[is_real]
        labels = labels[is_real]
        weights = weights[is_real]
    is_shifted = "tokens" in sample and "labels" in sample
    if not is_shifted:
        labels = labels.roll(-1)
        labels[-1:] = ignore_index
        weights = weights.roll(-1)
    labels = labels.masked_fill(labels == media_token_index, ignore_index)
    return ImageTextSample(
        __key__=str(sample.get("__key__", "")),
        tokens=tokens,
        labels=labels,
        loss_mask=weights * (labels != ignore_index),
        extras={key: value for key, value in sample.items() if key not in _KNOWN_KEYS},
        **{key: sample[key] for key in ("images", "num_image_tiles") if key in sample},
    )


def completed(sample: Encoded, media_token_index: int, ignore_index: int) -> Encoded:
    """A sample that the user's code filled may hold lists, and leave out its loss mask and evident tile counts."""
    if _is_complete(sample):
        return sample
    tokens = torch.as_tensor(sample.tokens, dtype=torch.int64)
    labels = torch.as_tensor(sample.labels, dtype=torch.int64)
    has_mask = sample.loss_mask is not None and len(sample.loss_mask) > 0
    mask = torch.as_tensor(sample.loss_mask if has_mask else labels != ignore_index).float()
    if tokens.ndim != 1 or not tokens.shape == labels.shape == mask.shape:
        raise ValueError(f"Sample {sample.__key__!r} needs flat tokens, with one label and one loss_mask for each.")

    images = _as_tiles(sample.images)
    places = int((tokens == media_token_index).sum())
    tiles = [] if sample.num_image_tiles is None else torch.as_tensor(sample.num_image_tiles).flatten().tolist()
    if not tiles:
        tiles = [len(images)] if places == 1 else [1] * places
    if len(tiles) != places or sum(tiles) != len(images) or 0 in tiles:
        raise ValueError(
            f"Sample {sample.__key__!r} has {places} image placeholders ({media_token_index}) and "
            f"{len(images)} tiles, which does not fit num_image_tiles={tiles}."
        )
    return replace(sample, tokens=tokens, labels=labels, loss_mask=mask, images=images, num_image_tiles=tiles)


def _is_complete(sample: ImageTextSample) -> bool:
    rows = (sample.tokens, sample.labels, sample.loss_mask)
    return (
        all(isinstance(row, Tensor) and row.shape == sample.tokens.shape for row in rows)
        and isinstance(sample.images, Tensor)
        and sample.images.ndim == 4
        and isinstance(sample.num_image_tiles, list)
        and sum(sample.num_image_tiles) == len(sample.images)
    )


def _as_tiles(images: Any) -> Tensor:
    if images is None or not len(images):
        return no_images()
    tiles = torch.stack(images) if isinstance(images, list) else torch.as_tensor(images)
    return tiles[None] if tiles.ndim == 3 else tiles
