"""Lays samples out as one picture, or one video, for the eye.

A grid is a list of columns. A column is a tensor (rows, C, T, H, W) within -1 and 1, and holds the versions of one
sample. Columns may differ in size and length.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST_TILE = 48
_GAP = 2
_GAP_SHADE = 0.5
_GIVEN_COLOUR = (1.0, -1.0, -1.0)  # Red.


def columns_of(rows: Sequence[Tensor]) -> list[Tensor]:
    """From rows of samples (B, C, ...), on the host and in RGB. Anything but RGB shows its first channel."""
    clips = torch.stack([_as_clips(row.detach().cpu().float()) for row in rows], dim=1)
    if clips.shape[2] != 3:
        clips = clips[:, :, :1].expand(-1, -1, 3, -1, -1, -1)
    return list(clips)


def mark_given_frames(column: Tensor, count: int) -> Tensor:
    """`column` with a red border around its first `count` frames."""
    height, width = column.shape[-2:]
    thickness = max(min(height, width) // 48, 1)
    inside = (slice(None), slice(None), slice(count), slice(thickness, -thickness), slice(thickness, -thickness))
    marked = column.clone()
    marked[:, :, :count] = torch.tensor(_GIVEN_COLOUR).view(3, 1, 1, 1)
    marked[inside] = column[inside]
    return marked


def has_motion(columns: Sequence[Tensor]) -> bool:
    return any(column.shape[2] > 1 for column in columns)


def make_grid(columns: Sequence[Tensor]) -> Tensor:
    """One picture (3, H, W) within 0 and 1. A clip shows its first, middle and last frames side by side."""
    strips = []
    for tiles in _tiles(columns):
        frames = tiles.shape[2]
        shown = tiles[:, :, sorted({0, frames // 2, frames - 1})]
        spaced = F.pad(shown, (0, 1), value=_GAP_SHADE)
        strips.append(torch.cat(spaced.unbind(2), dim=-1)[..., :-1])
    return _arrange(strips)


def make_moving_grid(columns: Sequence[Tensor]) -> Tensor:
    """The same layout as a video (T, 3, H, W), in which every tile plays. A shorter clip holds its last frame."""
    tiles = _tiles(columns)
    frames = max(column.shape[2] for column in tiles)
    pictures = [[column[:, :, min(time, column.shape[2] - 1)] for column in tiles] for time in range(frames)]
    return torch.stack([_arrange(picture) for picture in pictures])


def to_bytes(pictures: Tensor) -> Tensor:
    """(..., 3, H, W) within 0 and 1 as uint8 (..., H, W, 3)."""
    return (pictures * 255).round().to(torch.uint8).movedim(-3, -1).contiguous()


def to_shades(pixels: Tensor) -> Tensor:
    """From a model's range of -1 to 1 to that of 0 to 1."""
    return (pixels.nan_to_num().clamp(-1, 1) + 1) / 2


def _tiles(columns: Sequence[Tensor]) -> list[Tensor]:
    """The columns within 0 and 1 and of one height. Small samples are enlarged."""
    zoom = math.ceil(_SMALLEST_TILE / max(side for column in columns for side in column.shape[-2:]))
    height = max(column.shape[-2] for column in columns)
    padded = [F.pad(to_shades(column), (0, 0, 0, height - column.shape[-2]), value=_GAP_SHADE) for column in columns]
    return [column.repeat_interleave(zoom, dim=-1).repeat_interleave(zoom, dim=-2) for column in padded]


def _as_clips(samples: Tensor) -> Tensor:
    if samples.ndim < 4:  # Vectors and sequences become grey strips.
        samples = samples.reshape(len(samples), 1, -1, samples.shape[-1] if samples.ndim > 1 else 1)
    return samples[:, :, None] if samples.ndim == 4 else samples


def _arrange(columns: Sequence[Tensor]) -> Tensor:
    """Columns (rows, 3, H, W) as one picture (3, rows * H, the sum of W), with gaps."""
    spaced = [F.pad(column, (_GAP, 0, _GAP, 0), value=_GAP_SHADE) for column in columns]
    picture = torch.cat(torch.cat(spaced, dim=-1).unbind(0), dim=-2)
    return F.pad(picture, (0, _GAP, 0, _GAP), value=_GAP_SHADE)
