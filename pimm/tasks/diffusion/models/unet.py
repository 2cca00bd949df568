"""A small U-Net for images and video, and a word-level text encoder to go with it."""

import re
import zlib
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.tasks.diffusion.models.draws import upload
from pimm.utils.errors import ConfigError

_GROUPS = 8
_FREQUENCIES = 16


@MODELS.register_module()
class SmallDiffusionUNet(nn.Module):
    """A backbone for `PreconditionedDenoiser`, for (B, C, H, W) or (B, C, T, H, W) of any size.

    Args:
        in_channels: The channels of the data.
        channels: The width of each level, a multiple of 8. Each level has half the resolution of the one before.
        num_classes: Enables the argument `label`, which has one more value for no class.
        text_dim: Enables the arguments `text` and `text_mask`.
        temporal: Lets the frames of a video see each other.
        dropout: The chance of dropout in each block.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int] = (32, 64),
        num_classes: int | None = None,
        text_dim: int | None = None,
        temporal: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not channels or any(width < 1 or width % _GROUPS for width in channels):
            raise ConfigError(f"channels={channels!r} must be one or more multiples of {_GROUPS}.")
        embed = 4 * channels[0]
        self.embed_noise = nn.Linear(2 * _FREQUENCIES, embed)
        self.embed_label = None if num_classes is None else nn.Embedding(num_classes + 1, embed)
        self.embed_text = None if text_dim is None else nn.Linear(text_dim, embed)
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(embed, embed), nn.SiLU())
        self.stem = nn.Conv2d(in_channels, channels[0], 3, padding=1)
        self.down = nn.ModuleList(UNetBlock(width, embed, temporal, dropout) for width in channels)
        self.up = nn.ModuleList(UNetBlock(width, embed, temporal, dropout) for width in channels)
        self.shrink = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in pairwise(channels))
        self.grow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(channels))
        self.out = nn.Conv2d(channels[0], in_channels, 3, padding=1)

    def forward(
        self,
        x: Tensor,
        c_noise: Tensor,
        label: Tensor | None = None,
        text: Tensor | None = None,
        text_mask: Tensor | None = None,
    ) -> Tensor:
        is_video = x.ndim == 5
        frames = x.shape[2] if is_video else 1
        embedding = self._embedding(c_noise, label, text, text_mask).repeat_interleave(frames, dim=0)
        if is_video:
            x = x.transpose(1, 2).flatten(0, 1)  # (B * T, C, H, W)
        hidden = self.stem(x)
        skips = []
        for level, block in enumerate(self.down):
            if level > 0:
                hidden = self.shrink[level - 1](hidden)
            hidden = block(hidden, embedding, frames)
            skips.append(hidden)
        for level in reversed(range(len(self.up))):
            if level < len(self.grow):
                hidden = skips[level] + F.interpolate(self.grow[level](hidden), size=skips[level].shape[-2:])
            hidden = self.up[level](hidden, embedding, frames)
        output = self.out(hidden)
        return output.unflatten(0, (-1, frames)).transpose(1, 2) if is_video else output

    def _embedding(self, c_noise: Tensor, label: Tensor | None, text: Tensor | None, mask: Tensor | None) -> Tensor:
        """One vector for each sample, from its noise level, its label and the mean of its text."""
        if (label is None) != (self.embed_label is None):
            raise ConfigError("model.backbone.num_classes and model.condition.label go together. Set both.")
        if (text is None) != (self.embed_text is None):
            raise ConfigError("model.backbone.text_dim and model.condition.text go together. Set both.")
        angles = c_noise.float()[:, None] * torch.logspace(-0.5, 1.5, _FREQUENCIES, device=c_noise.device)
        total = self.embed_noise(torch.cat([angles.sin(), angles.cos()], dim=1).to(self.stem.weight.dtype))
        if self.embed_label is not None and label is not None:
            total = total + self.embed_label(label.reshape(-1).long())
        if self.embed_text is not None and text is not None:
            weights = torch.ones_like(text[..., :1]) if mask is None else mask[..., None].to(text.dtype)
            total = total + self.embed_text((text * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1))
        return self.embed(total)


class UNetBlock(nn.Module):
    """Two convolutions on a residual path, scaled and shifted in between by the embedding."""

    def __init__(self, channels: int, embed: int, temporal: bool, dropout: float) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(_GROUPS, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, 1, 1))
        self.across_time = nn.Conv2d(channels, channels, (3, 1), padding=(1, 0)) if temporal else None
        self.norm = nn.GroupNorm(_GROUPS, channels)
        self.modulate = nn.Linear(embed, 2 * channels)
        self.second = nn.Sequential(nn.SiLU(), nn.Dropout(dropout), nn.Conv2d(channels, channels, 3, 1, 1))

    def forward(self, x: Tensor, embedding: Tensor, frames: int) -> Tensor:
        hidden = self.first(x)
        if self.across_time is not None:
            clips = hidden.flatten(2).unflatten(0, (-1, frames)).transpose(1, 2)  # (B, C, T, H * W)
            hidden = hidden + self.across_time(clips).transpose(1, 2).reshape(hidden.shape)
        scale, shift = self.modulate(embedding)[..., None, None].chunk(2, dim=1)
        return x + self.second(self.norm(hidden) * (1 + scale) + shift)


@MODELS.register_module()
class HashedWordEncoder(nn.Module):
    """A trainable text encoder with no vocabulary file: each word is hashed to one of `buckets` embeddings.

    They have the width `dim`.
    """

    def __init__(self, dim: int = 32, buckets: int = 4096) -> None:
        super().__init__()
        self.buckets = buckets
        self.embedding = nn.Embedding(buckets + 1, dim, padding_idx=0)

    def forward(self, captions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The embeddings (B, L, dim), and the mask (B, L) of the places that hold a word."""
        words = [re.findall(r"\w+", caption.lower()) or [""] for caption in captions]
        rows = [[1 + zlib.crc32(word.encode()) % self.buckets for word in row] for row in words]
        length = max(map(len, rows))
        ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
        ids = upload(ids, self.embedding.weight.device)
        return self.embedding(ids), ids > 0
