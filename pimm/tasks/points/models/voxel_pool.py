"""A small point backbone in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.tasks.points.models.point import cloud_index, group_mean
from pimm.utils.errors import ConfigError


@MODELS.register_module()
class VoxelPoolNet(nn.Module):
    """Per-point features (N, channels) from `feat`, `coord` and `offset`, or logits if `num_classes` is given.

    At each of `grid_sizes`, a point learns its place in its voxel and the voxel's strongest features. Clouds in one
    batch never affect each other. `in_channels` is the width of `feat`, and `channels` that of every layer.
    """

    def __init__(
        self, in_channels: int, channels: int = 32, grid_sizes: Sequence[float] = (0.2, 0.8), num_classes: int = 0
    ) -> None:
        super().__init__()
        if any(size <= 0 for size in grid_sizes):
            raise ConfigError(f"grid_sizes={grid_sizes!r} must all be above 0.")
        self.in_channels = in_channels
        self.stem = _layer(in_channels, channels)
        self.blocks = nn.ModuleList(VoxelPoolBlock(channels, size) for size in grid_sizes)
        self.head = nn.Linear(channels, num_classes) if num_classes > 0 else nn.Identity()

    def forward(self, batch: dict[str, Any]) -> Tensor:
        feat = batch["feat"]
        coord = batch["coord"]
        if feat.shape[1] != self.in_channels:
            raise ConfigError(
                f"VoxelPoolNet has in_channels={self.in_channels}, but Collect's feat_keys give {feat.shape[1]}."
            )
        cloud = cloud_index(batch["offset"], len(coord))
        features = self.stem(feat)
        for block in self.blocks:
            features = block(features, coord, cloud)
        return self.head(features)


class VoxelPoolBlock(nn.Module):
    """Adds to each point's features what it learns from the others in its voxel."""

    def __init__(self, channels: int, grid_size: float) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.encode = _layer(channels + 3, channels)
        self.merge = _layer(2 * channels, channels)

    def forward(self, features: Tensor, coord: Tensor, cloud: Tensor) -> Tensor:
        scaled = coord.float() / self.grid_size
        voxel, voxels = _number_voxels(scaled.floor().long(), cloud)
        place = scaled - group_mean(scaled, voxel, voxels).index_select(0, voxel)
        encoded = self.encode(torch.cat([features, 2 * place.to(features.dtype)], dim=1))
        pooled = encoded.new_zeros(voxels, encoded.shape[1])
        pooled = pooled.scatter_reduce(0, voxel[:, None].expand_as(encoded), encoded, "amax")
        return features + self.merge(torch.cat([encoded, pooled.index_select(0, voxel)], dim=1))


def _layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


def _number_voxels(cells: Tensor, cloud: Tensor) -> tuple[Tensor, int]:
    """Each point's voxel as a number from 0, and how many voxels are occupied."""
    cells = cells - cells.amin(dim=0)
    key = cloud
    for axis, extent in zip(cells.T, cells.amax(dim=0) + 1, strict=True):
        key = key * extent + axis
    occupied, voxel = key.unique(return_inverse=True)
    return voxel, len(occupied)
