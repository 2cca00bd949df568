"""The stages of Point Transformer V3: a change of resolution, and then blocks."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from pimm.tasks.points.models.blocks import Block, Layers, MakeNorm
from pimm.tasks.points.models.level import Level
from pimm.tasks.points.models.point import Point, group_mean, group_reduce, shuffled
from pimm.tasks.points.models.sparse_conv import voxel_keys


class _Pooling(nn.Module):
    """Merges the points of each coarser voxel, and keeps the maximum of each channel.

    In training the coarser level takes the curves in a new random order, whatever `shuffle_orders` is, as Pointcept's.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int, make_norm: MakeNorm) -> None:
        super().__init__()
        self.stride = stride
        self.proj = nn.Linear(in_channels, out_channels)
        self.norm = Layers(make_norm(out_channels), nn.GELU())

    def coarsen(self, level: Level) -> Level:
        raise NotImplementedError

    def forward(self, features: Tensor, level: Level) -> tuple[Tensor, Level]:
        coarse = self.coarsen(level)
        if self.training:
            coarse.generator = level.generator
            coarse.orders = shuffled(coarse.orders, level.generator)
        pooled = group_reduce(self.proj(features), coarse.point.pooling_inverse, len(coarse.batch), "amax")
        return self.norm(pooled, coarse), coarse


def _merge(level: Level, keys: Tensor, cells: Tensor, averaged: Sequence[str], carried: Sequence[str]) -> Point:
    """One point for each distinct key, in ascending order."""
    fine = level.point
    sizes = level.coarser_shapes[0].sizes
    sorted_keys, order = keys.sort()
    sorted_cluster = (sorted_keys.diff(prepend=sorted_keys[:1]) != 0).cumsum(0)
    cluster = torch.empty_like(order).scatter_(0, order, sorted_cluster)
    bounds = torch.searchsorted(sorted_cluster, torch.arange(sum(sizes) + 1, device=keys.device))
    member = order[bounds[:-1]]
    coarse = Point(
        grid_coord=cells[member],
        batch=level.batch[member],
        offset=level.upload(list(accumulate(sizes))),
        pooling_parent=fine,
        pooling_inverse=cluster,
        idx_ptr=bounds,
    )
    for key in averaged:
        if key in fine and len(fine[key]) == len(keys):
            coarse[key] = group_mean(fine[key], cluster, sum(sizes))
    coarse.update({key: fine[key] for key in carried if key in fine})
    return coarse


class SerializedPooling(_Pooling):
    """PT-v3m1's: drops the last digits of the places on the curves. A cloud that has too few is left as it is."""

    def coarsen(self, level: Level) -> Level:
        depths = zip(level.shape.depths, level.coarser_shapes[0].depths, strict=True)
        shift = level.per_point([fine - coarse for fine, coarse in depths])
        keys = level.keys(level.orders[0]) >> 3 * shift << 3 * shift
        point = _merge(level, keys, level.voxels >> shift[:, None], ["coord"], ["condition", "context"])
        return Level(point, level.orders, level.coarser_shapes)


class GridPooling(_Pooling):
    """PT-v3m2's: divides the voxels by any stride, and lays the curves anew."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, make_norm: MakeNorm, orders: Sequence[str]
    ) -> None:
        super().__init__(in_channels, out_channels, stride, make_norm)
        self.orders = orders

    def coarsen(self, level: Level) -> Level:
        cells = level.voxels // self.stride
        keys = voxel_keys(cells, level.batch, 2**level.depth)
        averaged = ["coord", "origin_coord", "color"]
        point = _merge(level, keys, cells, averaged, carried=["condition", "context", "name", "split"])
        if "grid_size" in level.point:
            point.grid_size = level.point.grid_size * self.stride
        return Level(point, self.orders, level.coarser_shapes)


class Unpooling(nn.Module):
    """Projects a coarser level's features, and those that the encoder left at the finer one."""

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int, make_norm: MakeNorm) -> None:
        super().__init__()
        self.proj = Layers(nn.Linear(in_channels, out_channels), make_norm(out_channels), nn.GELU())
        self.proj_skip = Layers(nn.Linear(skip_channels, out_channels), make_norm(out_channels), nn.GELU())

    def forward(self, features: Tensor, coarse: Level, skipped: Tensor, fine: Level) -> tuple[Tensor, Tensor]:
        """The sum of the two, and the encoder's part of it."""
        skipped = self.proj_skip(skipped, fine)
        return skipped + self.proj(features, coarse).index_select(0, coarse.point.pooling_inverse), skipped


class _Stage(nn.Module):
    def _add_blocks(self, blocks: Sequence[Block]) -> None:
        for index, block in enumerate(blocks):
            self.add_module(f"block{index}", block)

    def _run_blocks(self, features: Tensor, level: Level, convolved: Tensor | None = None) -> Tensor:
        for name, block in self.named_children():
            if name.startswith("block"):
                features = block(features, level, convolved)
                convolved = None
        return features


class EncoderStage(_Stage):
    def __init__(self, down: nn.Module | None, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.down = down
        self._add_blocks(blocks)

    def forward(self, features: Tensor, level: Level) -> tuple[Tensor, Level]:
        if self.down is not None:
            features, level = self.down(features, level)
        return self._run_blocks(features, level), level


class DecoderStage(_Stage):
    """With `convolves_skip`, the first convolution reads the encoder's features alone. PT-v3m1's weights expect it."""

    def __init__(self, up: Unpooling, blocks: Sequence[Block], convolves_skip: bool) -> None:
        super().__init__()
        self.up = up
        self.convolves_skip = convolves_skip
        self._add_blocks(blocks)

    def forward(self, features: Tensor, coarse: Level, skipped: Tensor, fine: Level) -> Tensor:
        features, skipped = self.up(features, coarse, skipped, fine)
        return self._run_blocks(features, fine, skipped if self.convolves_skip else None)
