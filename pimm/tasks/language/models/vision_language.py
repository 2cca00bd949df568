"""A small vision-language model, for padded and packed batches alike."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.tasks.language.models.attention import dense_attention, packed_attention
from pimm.tasks.language.models.blocks import TransformerLayer, make_shape, rotary_angles
from pimm.tasks.language.models.tokens import expand_media, language_model_outputs
from pimm.utils.errors import ConfigError
from pimm.utils.packed import IMAGE_TOKEN_ID, PackedSeqParams


@MODELS.register_module()
class SmallVisionLanguageModel(nn.Module):
    """A causal transformer in which a tile becomes (tile_size / patch_size)² embeddings. Text alone works too.

    Args:
        vocab_size: The number of tokens.
        width: The width of the layers.
        depth: Their number.
        heads: The query heads.
        kv_heads: The key and value heads, by default as many.
        mlp_width: By default three times `width`.
        tile_size: The side of a tile, in pixels.
        patch_size: The side of the square that becomes one embedding.
        media_token_index: The token that stands for an image.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        kv_heads: int | None = None,
        mlp_width: int | None = None,
        tile_size: int = 336,
        patch_size: int = 14,
        media_token_index: int = IMAGE_TOKEN_ID,
    ) -> None:
        super().__init__()
        if not 0 < patch_size <= tile_size or tile_size % patch_size:
            raise ConfigError(f"patch_size={patch_size} must divide tile_size={tile_size}.")
        self.transformer_shape = replace(make_shape(width, depth, heads, kv_heads, mlp_width), vocab_size=vocab_size)
        self.tile_size = tile_size
        self.patch_size = patch_size
        self.media_token_index = media_token_index
        self.num_image_embeddings_per_tile = (tile_size // patch_size) ** 2
        self.embedding = nn.Embedding(vocab_size, width)
        self.vision = nn.Sequential(nn.Linear(3 * patch_size**2, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.patch_places = nn.Parameter(0.1 * torch.randn(self.num_image_embeddings_per_tile, width))
        self.layers = nn.ModuleList(_CausalLayer(self.transformer_shape) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.head = nn.Linear(width, vocab_size, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        expanded = expand_media(batch, self.num_image_embeddings_per_tile, self.media_token_index)
        x = self.embedding(expanded.tokens)
        # Also without images, so that every parameter has a gradient on every rank.
        x = x.masked_scatter(expanded.is_image[..., None], self._embed_tiles(batch.get("media")).to(x.dtype))
        angles = rotary_angles(expanded.positions, self.transformer_shape.head_size)
        for layer in self.layers:
            x = layer(x, angles, batch.get("packed_seq_params"))
        return language_model_outputs(self.head(self.norm(x)), expanded, self.training)

    def _embed_tiles(self, media: Tensor | None) -> Tensor:
        shape = (3, self.tile_size, self.tile_size)
        patch = self.patch_size
        if media is None or not len(media):
            media = self.patch_places.new_zeros(0, *shape)
        if media.shape[1:] != shape:
            raise ConfigError(f"Tiles are {tuple(media.shape[1:])}, but the model has tile_size={self.tile_size}.")
        patches = media.unfold(2, patch, patch).unfold(3, patch, patch)  # (tiles, 3, rows, columns, patch, patch)
        patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        return self.vision(patches.to(self.patch_places.dtype)) + self.patch_places


class _CausalLayer(TransformerLayer):
    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], params: PackedSeqParams | None) -> Tensor:
        query, key, value = self.project(x, angles)
        if params is not None:
            return self.finish(x, packed_attention(query[0], key[0], value[0], params)[None])
        # Padding is on the right, where no real token sees it.
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        attended = dense_attention(query, key, value, causal=True)
        return self.finish(x, attended.transpose(1, 2))
