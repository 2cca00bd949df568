"""Joins token sequences, with or without images, into padded or packed batches."""

import copy
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pimm.datasets.builder import COLLATES
from pimm.datasets.collate import collate_fn
from pimm.tasks.language.encoders.joining import (
    join_image_inputs,
    join_padded,
    join_sequences,
    join_tiles,
    join_token_inputs,
    slice_tokens,
    split_sequences,
)
from pimm.tasks.language.encoders.samples import (
    ImageTextRawBatch,
    ImageTextSample,
    PackedImageTextRawBatch,
    PackedImageTextSample,
)
from pimm.tasks.language.encoders.sequences import convert_to_packed, predict_seq_len
from pimm.tasks.language.encoders.token_dicts import Encoded, completed, from_token_dict, is_token_dict
from pimm.utils.errors import ConfigError
from pimm.utils.packed import IGNORE_INDEX, IMAGE_TOKEN_ID, BatchLayout, PackedSeqParams, round_up


@COLLATES.register_module()
class TokenCollator:
    """Pads a list of samples into a batch and, under `data.packing`, packs them into one.

    A sample is an `ImageTextSample`, or a dict in one of two conventions: `tokens` with `labels` already shifted, or
    Hugging Face's `input_ids` with `labels` not yet shifted. Without labels, every next token is supervised.
    It may also have `loss_mask`, `attention_mask`, `images`, `num_image_tiles` and `__key__`. Any other key reaches the
    batch with one entry for each sample: numbers as a tensor, and the rest as a list.

    Args:
        pad_token_id: The token that padding holds.
        pad_to_multiple_of: Each sample of a pack is rounded up to a multiple of this.
        num_image_embeddings_per_tile: The positions that one tile of an image takes in the model.
        media_token_index: The token that stands for an image.
        ignore_index: The label of a position that is not supervised.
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
        self._longest_document: int | None = None

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        return self.encode_batch(self.batch([self._in_rows(self.prepare(sample)) for sample in samples]))

    def _in_rows(self, sample: ImageTextSample) -> ImageTextSample:
        if self._longest_document is None or not sample.is_document:
            return sample
        return join_sequences(self.split_sample(sample, self._longest_document, may_cut=True))

    # What `data.packing` asks of a collate.

    def prepare(self, sample: Any) -> ImageTextSample:
        """`sample` as an `ImageTextSample`."""
        if is_token_dict(sample):
            sample = from_token_dict(sample, self.media_token_index, self.ignore_index)
        if not isinstance(sample, ImageTextSample):
            raise ConfigError(f"{type(self).__name__} needs samples with `tokens` or `input_ids`, not {sample!r:.80}.")
        return self._completed(sample)

    def sample_length(self, sample: ImageTextSample) -> int:
        """The room that a sample takes in a pack: with its tiles expanded, and rounded up."""
        sequences = split_sequences(self._completed(sample))
        return sum(round_up(self._real_length(sequence), self.pad_to_multiple_of) for sequence in sequences)

    def split_sample(self, sample: ImageTextSample, length: int, may_cut: bool) -> list[ImageTextSample]:
        """Parts of a long sample that can lie in different packs, each within `length` where that is possible.

        A chat of several sequences is split between them. With `may_cut`, a document is cut. No token is lost.
        """
        if sample.is_document and may_cut:
            step = max(self._rounded_down(length), 1)
            return [slice_tokens(sample, slice(start, start + step)) for start in range(0, len(sample.tokens), step)]
        groups: list[list[ImageTextSample]] = []
        used = 0
        for sequence in split_sequences(sample):
            room = self.sample_length(sequence)
            if not groups or used + room > length:
                groups.append([])
                used = 0
            groups[-1].append(sequence)
            used += room
        return [join_sequences(group) for group in groups]

    def splitting_at(self, length: int) -> "TokenCollator":
        """A copy in whose padded batches a document above `length` takes several rows."""
        collator = copy.copy(self)
        collator._longest_document = length
        return collator

    def truncate(self, sample: ImageTextSample, length: int) -> ImageTextSample | None:
        """The longest start of `sample` that fits `length` and splits no image, or None if nothing fits."""
        sample = self.split_sample(sample, length, may_cut=False)[0]
        if self.sample_length(sample) <= length:
            return sample
        is_image = sample.tokens == self.media_token_index
        widths = torch.ones_like(sample.tokens)
        widths[is_image] = widths.new_tensor(sample.num_image_tiles) * self.num_image_embeddings_per_tile
        kept = int((widths.cumsum(0) <= self._rounded_down(length)).sum())
        if not kept or kept < sample.images_end:
            return None
        tiles = sample.num_image_tiles[: int(is_image[:kept].sum())]
        return replace(slice_tokens(sample, slice(kept)), images=sample.images[: sum(tiles)], num_image_tiles=tiles)

    def collate_packs(self, packs: Sequence[Sequence[ImageTextSample]]) -> dict[str, Any]:
        """The model's dict for packs of prepared samples."""
        return self.encode_batch(self.batch([self.pack_selected_samples(pack) for pack in packs]))

    # The same steps, under the names of Energon's task encoders.

    def pack_selected_samples(self, samples: Sequence[ImageTextSample]) -> PackedImageTextSample:
        """One pack of these samples."""
        sequences, sequences_per_sample = self._sequences(samples)
        tokens, labels, position_ids, _, params = convert_to_packed(
            [sequence.tokens for sequence in sequences],
            [sequence.labels for sequence in sequences],
            self.num_image_embeddings_per_tile,
            self.media_token_index,
            self.ignore_index,
            self.pad_to_multiple_of,
            num_image_tiles=[sequence.num_image_tiles for sequence in sequences],
            pad_token_id=self.pad_token_id,
        )
        sizes = zip(sequences, params.seqlens_padded, params.seqlens, strict=True)
        widths = [len(sequence.tokens) + padded - real for sequence, padded, real in sizes]
        return PackedImageTextSample(
            __key__=",".join(sample.__key__ for sample in samples),
            tokens=tokens,
            labels=labels,
            loss_mask=join_padded([sequence.loss_mask for sequence in sequences], widths, 0)[None],
            token_inputs=_token_inputs(sequences, widths, rows=1),
            position_ids=position_ids,
            packed_seq_params=params,
            sequences_per_sample=sequences_per_sample,
            image_input_rows=_image_input_rows(sequences),
            **_images_and_extras(sequences),
        )

    def batch(self, samples: Sequence[Any]) -> ImageTextRawBatch:
        """Pad encoded samples to a batch, or lay packs end to end."""
        is_pack = [isinstance(sample, PackedImageTextSample) for sample in samples]
        if not samples or any(is_pack) != all(is_pack):
            raise ValueError("A batch needs at least one sample, and either all of them or none must be packs.")
        if all(is_pack):
            return self._join_packs([self._completed(pack) for pack in samples])
        return self._pad(samples)

    def encode_batch(
        self, batch: ImageTextRawBatch | None = None, *, batch_data: ImageTextRawBatch | None = None
    ) -> dict[str, Any]:
        """The dict that the model takes. `batch_data` is NeMo's name for `batch`."""
        if batch is not None and batch_data is None:
            return self._as_dict(batch)
        if batch is None and batch_data is not None:
            return self._as_dict(batch_data)
        raise TypeError("encode_batch takes one batch, as batch or as batch_data.")

    def _as_dict(self, batch: ImageTextRawBatch) -> dict[str, Any]:
        tiles = batch.num_image_tiles if len(batch.num_image_tiles) else [1] * len(batch.images)
        encoded = {
            **{key: _tensor_if_numbers(values) for key, values in batch.extras.items()},
            "__keys__": list(batch.__keys__),
            "media": batch.images,
            "num_media_tiles": torch.as_tensor(tiles, dtype=torch.int32),
            "tokens": batch.tokens,
            "labels": batch.labels,
            "loss_mask": batch.loss_mask,
            "attention_mask": batch.attention_mask,
        }
        if batch.image_inputs:
            encoded["image_inputs"] = batch.image_inputs
        if batch.token_inputs:
            encoded["token_inputs"] = batch.token_inputs
        if batch.layout is not None:
            positions = len(batch.images) * self.num_image_embeddings_per_tile + batch.image_tokens
            encoded["layout"] = replace(batch.layout, image_positions=positions)
        if isinstance(batch, PackedImageTextRawBatch):
            encoded["position_ids"] = batch.position_ids
            encoded["packed_seq_params"] = batch.packed_seq_params
            if batch.image_input_rows:
                encoded["image_input_rows"] = batch.image_input_rows
        else:
            encoded["position_ids"] = torch.arange(batch.tokens.shape[1]).repeat(len(batch.tokens), 1)
        return encoded

    def _completed(self, sample: Encoded) -> Encoded:
        return completed(sample, self.media_token_index, self.ignore_index)

    def _rounded_down(self, length: int) -> int:
        return length - length % self.pad_to_multiple_of

    def _real_length(self, sample: ImageTextSample) -> int:
        return predict_seq_len(
            sample.tokens, self.media_token_index, self.num_image_embeddings_per_tile, sample.num_image_tiles
        )

    def _sequences(self, samples: Sequence[ImageTextSample]) -> tuple[list[ImageTextSample], tuple[int, ...]]:
        """The sequences of all the samples, and how many each sample has."""
        by_sample = [split_sequences(self._completed(sample)) for sample in samples]
        return [sequence for sequences in by_sample for sequence in sequences], tuple(map(len, by_sample))

    def _pad(self, samples: Sequence[ImageTextSample]) -> ImageTextRawBatch:
        sequences, sequences_per_sample = self._sequences(samples)
        rows = len(sequences)
        lengths = tuple(self._real_length(sequence) for sequence in sequences)
        widths = [max(len(sequence.tokens) for sequence in sequences)] * rows
        return ImageTextRawBatch(
            __keys__=[sequence.__key__ for sequence in sequences],
            tokens=join_padded([sequence.tokens for sequence in sequences], widths, self.pad_token_id).view(rows, -1),
            labels=join_padded([sequence.labels for sequence in sequences], widths, self.ignore_index).view(rows, -1),
            loss_mask=join_padded([sequence.loss_mask for sequence in sequences], widths, 0).view(rows, -1),
            token_inputs=_token_inputs(sequences, widths, rows),
            layout=BatchLayout(
                lengths, rows * max(lengths), sequences_per_sample=_unless_all_one(sequences_per_sample)
            ),
            **_images_and_extras(sequences),
        )

    def _join_packs(self, packs: Sequence[PackedImageTextSample]) -> PackedImageTextRawBatch:
        lengths = tuple(length for pack in packs for length in pack.packed_seq_params.seqlens)
        padded = tuple(length for pack in packs for length in pack.packed_seq_params.seqlens_padded)
        sequences_per_sample = _unless_all_one(tuple(count for pack in packs for count in _sequence_counts(pack)))
        return PackedImageTextRawBatch(
            __keys__=[pack.__key__ for pack in packs],
            tokens=torch.cat([pack.tokens for pack in packs], dim=1),
            labels=torch.cat([pack.labels for pack in packs], dim=1),
            loss_mask=torch.cat([pack.loss_mask for pack in packs], dim=1),
            position_ids=torch.cat([pack.position_ids for pack in packs], dim=1),
            token_inputs=_token_inputs(packs, [pack.tokens.shape[1] for pack in packs], rows=1),
            packed_seq_params=PackedSeqParams.from_lengths(lengths, padded),
            layout=BatchLayout(lengths, sum(padded), packs=len(packs), sequences_per_sample=sequences_per_sample),
            image_input_rows=_image_input_rows(packs),
            **_images_and_extras(packs),
        )


def _sequence_counts(pack: PackedImageTextSample) -> tuple[int, ...]:
    return pack.sequences_per_sample or (1,) * len(pack.packed_seq_params.seqlens)


def _unless_all_one(counts: tuple[int, ...]) -> tuple[int, ...]:
    return counts if max(counts) > 1 else ()


def _images_and_extras(samples: Sequence[ImageTextSample]) -> dict[str, Any]:
    """Those fields of sequences or of packs, joined. An extra is None for a sequence that lacks it."""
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


def _image_input_rows(samples: Sequence[ImageTextSample]) -> dict[str, tuple[int, ...]]:
    """For each key of the `image_inputs` of sequences or of packs, the rows that each sequence has."""
    counts: dict[str, list[int]] = {key: [] for sample in samples for key in sample.image_inputs}
    for key, rows in counts.items():
        for sample in samples:
            if isinstance(sample, PackedImageTextSample):
                rows += sample.image_input_rows.get(key, [0] * len(sample.packed_seq_params.seqlens))
            else:
                rows.append(len(sample.image_inputs.get(key, ())))
    return {key: tuple(rows) for key, rows in counts.items()}


def _token_inputs(samples: Sequence[ImageTextSample], widths: Sequence[int], rows: int) -> dict[str, Tensor]:
    inputs = join_token_inputs([sample.token_inputs for sample in samples], widths)
    return {key: values.view(rows, -1) for key, values in inputs.items()}


def _tensor_if_numbers(values: list[Any]) -> Any:
    if all(isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0 for value in values):
        return collate_fn(values)
    return values
