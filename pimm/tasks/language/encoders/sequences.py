"""Lengths of token sequences whose placeholders expand into images, and their joining into a pack."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pimm.tasks.language.encoders.joining import join_padded
from pimm.utils.packed import IGNORE_INDEX, IMAGE_TOKEN_ID, PackedSeqParams, round_up

TokenIds = Tensor | np.ndarray | Sequence[int]


def predict_seq_len(
    tokens: TokenIds,
    media_token_index: int = IMAGE_TOKEN_ID,
    num_image_embeddings_per_tile: int = 576,
    num_image_tiles: Sequence[int] | None = None,
) -> int:
    """The positions that `tokens` take in the model. `num_image_tiles` has each image's tiles, by default 1."""
    ids = np.asarray(tokens)
    images = np.count_nonzero(ids == media_token_index)
    if num_image_tiles is not None and len(num_image_tiles) != images:
        raise ValueError(f"The tokens hold {images} image placeholders, but tiles for {len(num_image_tiles)} images.")
    tiles = images if num_image_tiles is None else sum(num_image_tiles)
    return int(ids.size - images + tiles * num_image_embeddings_per_tile)


def convert_to_packed(
    tokens: Sequence[TokenIds],
    labels: Sequence[TokenIds],
    num_image_embeddings_per_tile: int = 576,
    media_token_index: int = IMAGE_TOKEN_ID,
    ignore_index: int = IGNORE_INDEX,
    pad_to_multiple_of: int = 64,
    *,
    num_image_tiles: Sequence[Sequence[int]] | None = None,
    pad_token_id: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, PackedSeqParams]:
    """Join samples into tokens, labels, position ids and loss mask, each (1, T), and their `PackedSeqParams`.

    Each sample is padded until its length with images expanded is a multiple of `pad_to_multiple_of`. Positions
    restart at each sample, and count a placeholder as one.
    """
    if not len(tokens) or [len(row) for row in tokens] != [len(row) for row in labels]:
        raise ValueError("convert_to_packed needs at least one sample, and one label for each token.")
    token_rows = [torch.as_tensor(row, dtype=torch.int64) for row in tokens]
    label_rows = [torch.as_tensor(row, dtype=torch.int64) for row in labels]
    tile_rows = [None] * len(tokens) if num_image_tiles is None else num_image_tiles
    if len(tile_rows) != len(tokens) or not all(tiles is None or np.ndim(tiles) == 1 for tiles in tile_rows):
        raise ValueError("num_image_tiles needs one list for each sample, with the tiles of each of its images.")

    lengths = [
        predict_seq_len(row, media_token_index, num_image_embeddings_per_tile, tiles)
        for row, tiles in zip(token_rows, tile_rows, strict=True)
    ]
    padded = [round_up(length, pad_to_multiple_of) for length in lengths]
    widths = [len(row) + full - real for row, full, real in zip(token_rows, padded, lengths, strict=True)]
    packed_tokens = join_padded(token_rows, widths, pad_token_id)[None]
    packed_labels = join_padded(label_rows, widths, ignore_index)[None]
    positions = torch.from_numpy(np.concatenate([np.arange(width, dtype=np.int64) for width in widths]))[None]
    loss_mask = (packed_labels != ignore_index).float()
    return packed_tokens, packed_labels, positions, loss_mask, PackedSeqParams.from_lengths(lengths, padded)
