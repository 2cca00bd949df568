"""Joins token sequences, with or without images, into padded or packed batches."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pimm.datasets.builder import COLLATES
from pimm.datasets.collate import collate_fn
from pimm.tasks.language.encoders.encoders import join_tiles
from pimm.tasks.language.encoders.joint import join_image_inputs, join_token_inputs
from pimm.tasks.language.encoders.samples import (
    ImageTextRawBatch,
    ImageTextSample,
    PackedImageTextRawBatch,
    PackedImageTextSample,
    no_images,
)
from pimm.tasks.language.encoders.sequences import convert_to_packed, join_padded, predict_seq_len
from pimm.utils.errors import ConfigError
from pimm.utils.packed import IGNORE_INDEX, IMAGE_TOKEN_ID, BatchLayout, PackedSeqParams, round_up

_OWN_KEYS = ("tokens", "input_ids", "labels", "loss_mask", "attention_mask", "images", "num_image_tiles", "__key__")


@COLLATES.register_module()
class TokenCollator:
    """Pads a list of samples into a batch and, under `data.packing`, packs them into one.

    A sample is an `ImageTextSample`, or a dict in one of two conventions: `tokens` with `labels` already shifted, or
    Hugging Face's `input_ids` with `labels` not yet shifted. Without labels, every next token is supervised.
    It may also have `loss_mask`, `attention_mask`, `images`, `num_image_tiles` and `__key__`. Any other key reaches the
    batch with one entry for each sample: numbers as a tensor, and the rest as a list.
    `pad_to_multiple_of` rounds up each sample of a pack.
    """

    def __init__(
        self,
        pad_token_id: int = 0,
        pad_to_multiple_of: int = 1,
        num_image_embeddings_per_tile: int = 576,
        media_token_index: int = IMAGE_TOKEN_ID,
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        if pad_to_multiple_of < 1:
            raise ConfigError(f"pad_to_multiple_of={pad_to_multiple_of} must be at least 1.")
        if num_image_embeddings_per_tile < 1:
            raise ConfigError(f"num_image_embeddings_per_tile={num_image_embeddings_per_tile} must be at least 1.")
        self.pad_token_id = pad_token_id
        self.pad_to_multiple_of = pad_to_multiple_of
        self.num_image_embeddings_per_tile = num_image_embeddings_per_tile
        self.media_token_index = media_token_index
        self.ignore_index = ignore_index

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        return self.encode_batch(self.batch([self.prepare(sample) for sample in samples]))

    def collate_packs(self, packs: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """The model's dict for packs of prepared samples."""
        return self.encode_batch(self.batch([self.pack_selected_samples(pack) for pack in packs]))

    def prepare(self, sample: Any) -> ImageTextSample:
        """`sample` as an `ImageTextSample`."""
        if isinstance(sample, ImageTextSample):
            return self._complete(sample)
        if not is_token_dict(sample):
            raise ConfigError(f"{type(self).__name__} needs samples with `tokens` or `input_ids`, not {sample!r:.80}.")
        tokens = torch.as_tensor(sample["tokens" if "tokens" in sample else "input_ids"], dtype=torch.int64)
        labels = torch.as_tensor(sample.get("labels", tokens), dtype=torch.int64)
        weights = torch.as_tensor(sample["loss_mask"]).float() if "loss_mask" in sample else torch.ones(labels.shape)
        if tokens.ndim != 1 or not len(tokens) or not tokens.shape == labels.shape == weights.shape:
            shapes = [tuple(values.shape) for values in (tokens, labels, weights)]
            raise ValueError(f"Tokens, labels and loss mask must be flat, equally long and not empty, not {shapes}.")
        if sample.get("attention_mask") is not None:
            real = torch.as_tensor(sample["attention_mask"]).bool()
            tokens, labels, weights = tokens[real], labels[real], weights[real]
        if "tokens" not in sample or "labels" not in sample:
            labels, weights = labels.roll(-1), weights.roll(-1)
            labels[-1:] = self.ignore_index
        labels = labels.masked_fill(labels == self.media_token_index, self.ignore_index)
        encoded = ImageTextSample(
            __key__=str(sample.get("__key__", "")),
            tokens=tokens,
            labels=labels,
            loss_mask=weights * (labels != self.ignore_index),
            extras={key: value for key, value in sample.items() if key not in _OWN_KEYS},
            **{key: sample[key] for key in ("images", "num_image_tiles") if key in sample},
        )
        return self._complete(encoded)

    def _complete(self, sample: Any) -> Any:
        """A sample that the user's code filled may hold lists, and leave out its loss mask and evident tile counts."""
        rows, images, tiles = (sample.tokens, sample.labels, sample.loss_mask), sample.images, sample.num_image_tiles
        if (
            all(isinstance(row, torch.Tensor) and row.shape == rows[0].shape for row in rows)
            and getattr(images, "ndim", 0) == 4
            and isinstance(tiles, list)
            and sum(tiles) == len(images)
        ):
            return sample
        tokens, labels = (torch.as_tensor(row, dtype=torch.int64) for row in rows[:2])
        mask = torch.as_tensor(labels != self.ignore_index if rows[2] is None or not len(rows[2]) else rows[2]).float()
        if tokens.ndim != 1 or not tokens.shape == labels.shape == mask.shape:
            raise ValueError(f"Sample {sample.__key__!r} needs flat tokens, with one label and one loss_mask for each.")
        images = no_images() if images is None or not len(images) else images
        images = torch.stack([*images]) if isinstance(images, list) else torch.as_tensor(images)
        images, places = images[None] if images.ndim == 3 else images, int((tokens == self.media_token_index).sum())
        tiles = [] if tiles is None else torch.as_tensor(tiles).flatten().tolist()
        tiles = tiles or ([len(images)] if places == 1 else [1] * places)
        if len(tiles) != places or sum(tiles) != len(images) or 0 in tiles:
            raise ValueError(
                f"Sample {sample.__key__!r} has {places} image placeholders ({self.media_token_index}) and "
                f"{len(images)} tiles, which does not fit num_image_tiles={tiles}."
            )
        return replace(sample, tokens=tokens, labels=labels, loss_mask=mask, images=images, num_image_tiles=tiles)

    def sample_length(self, sample: ImageTextSample) -> int:
        """The room that a sample takes in a pack: with its tiles expanded, and rounded up."""
        return round_up(self._real_length(self._complete(sample)), self.pad_to_multiple_of)

    def truncate(self, sample: ImageTextSample, length: int) -> ImageTextSample | None:
        """The longest start of `sample` that fits `length` and splits no image, or None if nothing fits."""
        is_image = sample.tokens == self.media_token_index
        widths = torch.ones_like(sample.tokens)
        widths[is_image] = widths.new_tensor(sample.num_image_tiles) * self.num_image_embeddings_per_tile
        kept = int((widths.cumsum(0) <= length - length % self.pad_to_multiple_of).sum())
        if not kept or kept < sample.images_end:
            return None
        tiles = sample.num_image_tiles[: int(is_image[:kept].sum())]
        rows = {name: getattr(sample, name)[:kept] for name in ("tokens", "labels", "loss_mask")}
        rows["token_inputs"] = {key: row[:kept] for key, row in sample.token_inputs.items()}
        return replace(sample, **rows, images=sample.images[: sum(tiles)], num_image_tiles=tiles)

    def pack_selected_samples(self, samples: Sequence[ImageTextSample]) -> PackedImageTextSample:
        """One pack of these samples."""
        samples = [self._complete(sample) for sample in samples]
        tokens, labels, position_ids, _, params = convert_to_packed(
            [sample.tokens for sample in samples],
            [sample.labels for sample in samples],
            self.num_image_embeddings_per_tile,
            self.media_token_index,
            self.ignore_index,
            self.pad_to_multiple_of,
            num_image_tiles=[sample.num_image_tiles for sample in samples],
            pad_token_id=self.pad_token_id,
        )
        sizes = zip(samples, params.seqlens_padded, params.seqlens, strict=True)
        widths = [len(sample.tokens) + full - real for sample, full, real in sizes]
        return PackedImageTextSample(
            __key__=",".join(sample.__key__ for sample in samples),
            tokens=tokens,
            labels=labels,
            loss_mask=join_padded([sample.loss_mask for sample in samples], widths, 0)[None],
            token_inputs=_token_inputs(samples, widths, rows=1),
            position_ids=position_ids,
            packed_seq_params=params,
            **_joined(samples),
        )

    def batch(self, samples: Sequence[Any]) -> ImageTextRawBatch:
        """Pad encoded samples to a batch, or lay packs end to end."""
        packed = [isinstance(sample, PackedImageTextSample) for sample in samples]
        if not samples or any(packed) != all(packed):
            raise ValueError("A batch needs at least one sample, and either all of them or none must be packs.")
        samples = [self._complete(sample) for sample in samples]
        common = dict(__keys__=[sample.__key__ for sample in samples], **_joined(samples))
        return self._join_packs(samples, common) if packed[0] else self._pad(samples, common)

    def encode_batch(self, batch: Any = None, *, batch_data: ImageTextRawBatch | None = None) -> dict[str, Any]:
        """The dict that the model takes, from an `ImageTextRawBatch`. `batch_data` is NeMo's name for `batch`."""
        if (batch is None) == (batch_data is None):
            raise TypeError("encode_batch takes one batch, as batch or as batch_data.")
        batch = batch_data if batch is None else batch
        images = batch.images
        tiles = batch.num_image_tiles if len(batch.num_image_tiles) else [1] * len(images)
        encoded = {
            **{key: _tensor_if_numbers(values) for key, values in batch.extras.items()},
            "__keys__": list(batch.__keys__),
            "media": images,
            "num_media_tiles": torch.as_tensor(tiles, dtype=torch.int32),
            "tokens": batch.tokens,
            "labels": batch.labels,
            "loss_mask": batch.loss_mask,
            "attention_mask": batch.attention_mask,
        }
        encoded |= {key: inputs for key in ("image_inputs", "token_inputs") if (inputs := getattr(batch, key))}
        if batch.layout is not None:
            positions = len(images) * self.num_image_embeddings_per_tile + batch.image_tokens
            encoded["layout"] = replace(batch.layout, image_positions=positions)
        if isinstance(batch, PackedImageTextRawBatch):
            return encoded | {"position_ids": batch.position_ids, "packed_seq_params": batch.packed_seq_params}
        return encoded | {"position_ids": torch.arange(batch.tokens.shape[1]).repeat(len(batch.tokens), 1)}

    def _real_length(self, sample: ImageTextSample) -> int:
        return predict_seq_len(
            sample.tokens, self.media_token_index, self.num_image_embeddings_per_tile, sample.num_image_tiles
        )

    def _pad(self, samples: Sequence[ImageTextSample], common: dict[str, Any]) -> ImageTextRawBatch:
        lengths = tuple(self._real_length(sample) for sample in samples)
        widths = [max(len(sample.tokens) for sample in samples)] * len(samples)
        for name, value in (("tokens", self.pad_token_id), ("labels", self.ignore_index), ("loss_mask", 0)):
            rows = [getattr(sample, name) for sample in samples]
            common[name] = join_padded(rows, widths, value).view(len(samples), -1)
        common["token_inputs"] = _token_inputs(samples, widths, rows=len(samples))
        return ImageTextRawBatch(**common, layout=BatchLayout(lengths, len(lengths) * max(lengths)))

    def _join_packs(self, packs: Sequence[PackedImageTextSample], common: dict[str, Any]) -> PackedImageTextRawBatch:
        lengths = tuple(length for pack in packs for length in pack.packed_seq_params.seqlens)
        padded = tuple(length for pack in packs for length in pack.packed_seq_params.seqlens_padded)
        for name in ("tokens", "labels", "loss_mask", "position_ids"):
            common[name] = torch.cat([getattr(pack, name) for pack in packs], dim=1)
        return PackedImageTextRawBatch(
            **common,
            token_inputs=_token_inputs(packs, [pack.tokens.shape[1] for pack in packs], rows=1),
            packed_seq_params=PackedSeqParams.from_lengths(lengths, padded),
            layout=BatchLayout(lengths, sum(padded), packs=len(packs)),
        )


def is_token_dict(sample: Any) -> bool:
    return isinstance(sample, Mapping) and ("tokens" in sample or "input_ids" in sample)


def _joined(samples: Sequence[ImageTextSample]) -> dict[str, Any]:
    """The images and extras of samples or of packs. An extra is None for a sample that lacks it."""
    extras: dict[str, list[Any]] = {key: [] for sample in samples for key in sample.extras}
    for key, values in extras.items():
        for sample in samples:
            if isinstance(sample, PackedImageTextSample):
                values += sample.extras.get(key, [None] * len(sample.packed_seq_params.seqlens))
            else:
                values.append(sample.extras.get(key))
    return {
        "images": join_tiles([sample.images for sample in samples]),
        "num_image_tiles": [int(tiles) for sample in samples for tiles in sample.num_image_tiles],
        "extras": extras,
        "image_inputs": join_image_inputs([sample.image_inputs for sample in samples]),
        "image_tokens": sum(sample.image_tokens for sample in samples),
    }


def _token_inputs(samples: Sequence[ImageTextSample], widths: Sequence[int], rows: int) -> dict[str, torch.Tensor]:
    inputs = join_token_inputs([sample.token_inputs for sample in samples], widths)
    return {key: values.view(rows, -1) for key, values in inputs.items()}


def _tensor_if_numbers(values: list[Any]) -> Any:
    is_number = (isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0 for value in values)
    return collate_fn(values) if all(is_number) else values
