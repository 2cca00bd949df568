"""Lengths of token sequences whose placeholders expand into images, and their joining into a pack."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pimm.utils.packed import IGNORE_INDEX, IMAGE_TOKEN_ID, PackedSeqParams, round_up


def predict_seq_len(
    tokens: Any,
    media_token_index: int = IMAGE_TOKEN_ID,
    num_image_embeddings_per_tile: int = 576,
    num_image_tiles: Sequence[int] | None = None,
) -> int:
    """The positions that `tokens` take in the model. `num_image_tiles` has each image's tiles, by default 1."""
    tokens = np.asarray(tokens)
    images = np.count_nonzero(tokens == media_token_index)
    if num_image_tiles is not None and len(num_image_tiles) != images:
        raise ValueError(f"The tokens hold {images} image placeholders, but tiles for {len(num_image_tiles)} images.")
    tiles = images if num_image_tiles is None else sum(num_image_tiles)
    return int(tokens.size - images + tiles * num_image_embeddings_per_tile)


def convert_to_packed(
    tokens: Sequence[Any],
    labels: Sequence[Any],
    num_image_embeddings_per_tile: int = 576,
    media_token_index: int = IMAGE_TOKEN_ID,
    ignore_index: int = IGNORE_INDEX,
    pad_to_multiple_of: int = 64,
    *,
    num_image_tiles: Sequence[Sequence[int]] | None = None,
    pad_token_id: int = 0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, PackedSeqParams]:
    """Join samples into tokens, labels, position ids and loss mask, each (1, T), and their `PackedSeqParams`.

    Each sample is padded until its length with images expanded is a multiple of `pad_to_multiple_of`. Positions
    restart at each sample, and count a placeholder as one.
    """
    if not len(tokens) or [len(row) for row in tokens] != [len(row) for row in labels]:
        raise ValueError("convert_to_packed needs at least one sample, and one label for each token.")
    tokens, labels = ([torch.as_tensor(row, dtype=torch.int64) for row in rows] for rows in (tokens, labels))
    tiles = [None] * len(tokens) if num_image_tiles is None else num_image_tiles
    if len(tiles) != len(tokens) or not all(own is None or np.ndim(own) == 1 for own in tiles):
        raise ValueError("num_image_tiles needs one list for each sample, with the tiles of each of its images.")
    lengths = [
        predict_seq_len(row, media_token_index, num_image_embeddings_per_tile, own)
        for row, own in zip(tokens, tiles, strict=True)
    ]
    padded = [round_up(length, pad_to_multiple_of) for length in lengths]
    widths = [len(row) + full - real for row, full, real in zip(tokens, padded, lengths, strict=True)]
    packed_labels = join_padded(labels, widths, ignore_index)
    return (
        join_padded(tokens, widths, pad_token_id)[None],
        packed_labels[None],
        torch.from_numpy(np.concatenate([np.arange(width, dtype=np.int64) for width in widths]))[None],
        (packed_labels != ignore_index).float()[None],
        PackedSeqParams.from_lengths(lengths, padded),
    )


def join_padded(rows: Sequence[torch.Tensor], widths: Sequence[int], value: float) -> torch.Tensor:
    """The rows end to end, each filled up to its width with `value`."""
    parts = []
    for row, width in zip(rows, widths, strict=True):
        parts += [row] if len(row) == width else [row, row.new_full((width - len(row),), value)]
    return torch.cat(parts)
