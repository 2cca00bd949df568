"""Joins the fields of encoded samples, and takes a sample of several sequences apart again."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.language.encoders.samples import ImageTextSample, SequenceSize, no_images
from pimm.utils.errors import ConfigError


def join_padded(rows: Sequence[Tensor], widths: Sequence[int], value: float) -> Tensor:
    """The rows end to end, each filled up to its width with `value`."""
    parts = []
    for row, width in zip(rows, widths, strict=True):
        parts.append(row)
        if len(row) < width:
            parts.append(row.new_full((width - len(row),), value))
    return torch.cat(parts)


def join_tiles(images: Sequence[Tensor]) -> Tensor:
    """The tiles of several images or samples as one (tiles, C, H, W). No blank ones are added."""
    present = [tiles for tiles in images if len(tiles)]
    shapes = sorted({tuple(tiles.shape[1:]) for tiles in present})
    if len(shapes) > 1:
        raise ConfigError(f"Tiles have shapes {shapes[:3]}. Make image_processor resize or crop them to one size.")
    return torch.cat(present) if present else no_images()


def join_token_inputs(inputs: Sequence[Mapping[str, Tensor]], widths: Sequence[int]) -> dict[str, Tensor]:
    """Each key's rows end to end, filled up to `widths` with 0, which is also what a sample that lacks the key gets."""
    blanks = {key: row.new_zeros(0) for sample in inputs for key, row in sample.items()}
    return {
        key: join_padded([sample.get(key, blank).flatten() for sample in inputs], widths, 0)
        for key, blank in blanks.items()
    }


def join_image_inputs(inputs: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Each key's tensors along their first dimension, with the others padded by 0, as processors do for a batch."""
    keys = dict.fromkeys(key for sample in inputs for key in sample)
    return {key: _cat_padded([torch.as_tensor(sample[key]) for sample in inputs if key in sample]) for key in keys}


def _cat_padded(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    if all(list(tensor.shape[1:]) == shape for tensor in tensors):
        return torch.cat(tensors)
    lengths = [len(tensor) for tensor in tensors]
    result = tensors[0].new_zeros(sum(lengths), *shape)
    for place, tensor in zip(result.split(lengths), tensors, strict=True):
        place[tuple(map(slice, tensor.shape))] = tensor
    return result


def join_sequences(sequences: Sequence[ImageTextSample]) -> ImageTextSample:
    """One sample that holds these sequences. It has the first one's key and extras."""
    if len(sequences) == 1:
        return sequences[0]
    sizes = tuple(_size_of(sequence) for sequence in sequences)
    return replace(
        sequences[0],
        tokens=torch.cat([sequence.tokens for sequence in sequences]),
        labels=torch.cat([sequence.labels for sequence in sequences]),
        loss_mask=torch.cat([sequence.loss_mask for sequence in sequences]),
        images=join_tiles([sequence.images for sequence in sequences]),
        num_image_tiles=[tiles for sequence in sequences for tiles in sequence.num_image_tiles],
        image_inputs=join_image_inputs([sequence.image_inputs for sequence in sequences]),
        token_inputs=join_token_inputs([s.token_inputs for s in sequences], [size.tokens for size in sizes]),
        image_tokens=sum(size.image_tokens for size in sizes),
        sequence_sizes=sizes,
    )


def _size_of(sequence: ImageTextSample) -> SequenceSize:
    return SequenceSize(
        tokens=len(sequence.tokens),
        images=len(sequence.num_image_tiles),
        image_inputs={key: len(values) for key, values in sequence.image_inputs.items()},
        image_tokens=sequence.image_tokens,
        images_end=sequence.images_end,
    )


def split_sequences(sample: ImageTextSample) -> list[ImageTextSample]:
    """The sequences of a sample, each as a sample."""
    if not sample.sequence_sizes:
        return [sample]
    if sum(size.tokens for size in sample.sequence_sizes) != len(sample.tokens):
        raise ValueError(f"Sample {sample.__key__!r} has {len(sample.tokens)} tokens, which its sequence_sizes deny.")
    sequences = []
    rest = sample
    for size in sample.sequence_sizes:
        first, rest = _take(rest, size)
        sequences.append(first)
    return sequences


def _take(sample: ImageTextSample, size: SequenceSize) -> tuple[ImageTextSample, ImageTextSample]:
    """The first sequence, which has `size`, and the rest."""
    tiles = sum(sample.num_image_tiles[: size.images])
    first = replace(
        slice_tokens(sample, slice(size.tokens)),
        images=sample.images[:tiles],
        num_image_tiles=sample.num_image_tiles[: size.images],
        image_inputs={key: sample.image_inputs[key][:rows] for key, rows in size.image_inputs.items()},
        image_tokens=size.image_tokens,
        images_end=size.images_end,
        sequence_sizes=(),
    )
    rest = replace(
        slice_tokens(sample, slice(size.tokens, None)),
        images=sample.images[tiles:],
        num_image_tiles=sample.num_image_tiles[size.images :],
        image_inputs={key: rows[size.image_inputs.get(key, 0) :] for key, rows in sample.image_inputs.items()},
    )
    return first, rest


def slice_tokens(sample: ImageTextSample, part: slice) -> ImageTextSample:
    """`sample` with that part of each field that has a value for each token. Its images stay as they are."""
    return replace(
        sample,
        tokens=sample.tokens[part],
        labels=sample.labels[part],
        loss_mask=sample.loss_mask[part],
        token_inputs={key: row[part] for key, row in sample.token_inputs.items()},
    )
