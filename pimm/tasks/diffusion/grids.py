"""Lays samples out as one picture, or one video, for the eye."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST_TILE = 48
_GAP, _GAP_SHADE = 2, 0.5


def make_grid(rows: Sequence[Tensor]) -> Tensor:
    """One (3, H, W) picture within 0..1 from rows of samples (B, C, ...) within -1..1, one column a sample.

    A video (B, C, T, H, W) shows its first, middle and last frames side by side.
    """
    tiles = _tiles(rows)
    frames = tiles.shape[2]
    shown = sorted({0, frames // 2, frames - 1})
    return _arrange(torch.cat(F.pad(tiles[:, :, shown], (0, 1), value=_GAP_SHADE).unbind(2), dim=-1)[..., :-1])


def make_moving_grid(rows: Sequence[Tensor]) -> Tensor:
    """The same layout as a video (T, 3, H, W), in which every tile plays."""
    return torch.stack([_arrange(frame) for frame in _tiles(rows).unbind(2)])


def to_bytes(pictures: Tensor) -> Tensor:
    """(..., 3, H, W) within 0..1 as uint8 (..., H, W, 3)."""
    return (pictures * 255).round().to(torch.uint8).movedim(-3, -1).contiguous()


def _tiles(rows: Sequence[Tensor]) -> Tensor:
    """(rows, B, T, 3, H, W). Anything but RGB shows its first channel, and small samples are enlarged."""
    clips = torch.stack([_as_clips(row.detach().cpu().float()) for row in rows]).transpose(2, 3)
    if clips.shape[3] != 3:
        clips = clips[:, :, :, :1].expand(-1, -1, -1, 3, -1, -1)
    zoom = -(-_SMALLEST_TILE // max(clips.shape[-2:]))
    clips = (clips.nan_to_num().clamp(-1, 1) + 1) / 2
    return clips.repeat_interleave(zoom, dim=-1).repeat_interleave(zoom, dim=-2)


def _as_clips(samples: Tensor) -> Tensor:
    if samples.ndim < 4:  # Vectors and sequences become grey strips.
        samples = samples.reshape(len(samples), 1, -1, samples.shape[-1] if samples.ndim > 1 else 1)
    return samples[:, :, None] if samples.ndim == 4 else samples


def _arrange(tiles: Tensor) -> Tensor:
    """(rows, B, 3, H, W) as (3, rows * H, B * W), with gaps."""
    padded = F.pad(tiles, (_GAP, 0, _GAP, 0), value=_GAP_SHADE)
    return F.pad(padded.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2), (0, _GAP, 0, _GAP), value=_GAP_SHADE)
