"""A batch of point clouds, and the small helpers that models written for Pointcept import.

Clouds lie one after another. `offset` holds their cumulative ends, and `batch` each point's cloud.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.points.models.curves import encode_all


def offset2bincount(offset: Tensor) -> Tensor:
    """The size of each cloud."""
    return offset.diff(prepend=offset.new_zeros(1))


def bincount2offset(bincount: Tensor) -> Tensor:
    return bincount.cumsum(0)


def offset2batch(offset: Tensor) -> Tensor:
    """Each point's cloud. `cloud_index` gives the same without waiting for the device."""
    return torch.repeat_interleave(offset2bincount(offset).long())


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0)


def off_diagonal(matrix: Tensor) -> Tensor:
    """The entries of a square matrix that are not on its diagonal, row by row."""
    return matrix[~torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)]


def cloud_index(offset: Tensor, size: int) -> Tensor:
    """For each of `size` points, the number of its cloud, from the clouds' cumulative ends."""
    return torch.bucketize(torch.arange(size, device=offset.device), offset, right=True)


def group_mean(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """The mean (groups, C) of the rows of `values` (N, C) in each group, summed in at least float32."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    sizes = wide.new_zeros(groups, 1).index_add_(0, group, wide.new_ones(len(group), 1))
    return (wide.new_zeros(groups, wide.shape[1]).index_add(0, group, wide) / sizes.clamp(min=1)).to(values.dtype)


def group_reduce(values: Tensor, group: Tensor, groups: int, how: str) -> Tensor:
    """The "amax" or "amin" (groups, C) of the rows of `values` (N, C) in each group. An empty group gives 0."""
    result = values.new_zeros(groups, values.shape[1])
    return result.scatter_reduce(0, group[:, None].expand_as(values), values, how, include_self=False)


class Point(dict[str, Any]):
    """A dict of a batch's entries with attribute access. Given `offset` or `batch`, it adds the other."""

    offset: Tensor
    batch: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "offset" in self and "batch" not in self:
            self.batch = cloud_index(self.offset, len(self.feat)) if "feat" in self else offset2batch(self.offset)
        elif "batch" in self and "offset" not in self:
            self.offset = batch2offset(self.batch)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"The batch has no {key!r}. It has: {', '.join(self)}. See Collect's keys.")
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def copy(self) -> "Point":
        return Point(self)

    def voxels(self) -> Tensor:
        """`grid_coord`. If it is missing, it is set from `coord` and `grid_size`, from each cloud's own corner."""
        if "grid_coord" not in self:
            if "grid_size" not in self:
                raise ValueError(
                    "The batch has neither 'grid_coord' nor 'grid_size'. Give GridSample return_grid_coord=True, "
                    "and add 'grid_coord' to Collect's keys."
                )
            sizes = torch.as_tensor(self.grid_size, device=self.coord.device).reshape(-1, 1)
            size = sizes[self.batch] if len(sizes) == len(self.offset) else sizes[0]
            corner = group_reduce(self.coord, self.batch, len(self.offset), "amin")[self.batch]
            self.grid_coord = torch.div(self.coord - corner, size, rounding_mode="trunc").long()
        return self.grid_coord

    def serialization(
        self, order: str | Sequence[str] = "z", depth: int | None = None, shuffle_orders: bool = False
    ) -> None:
        """Set `serialized_code`, `serialized_order` and `serialized_inverse`, each (orders, N), as Pointcept does."""
        voxels = self.voxels().long()
        orders = [order] if isinstance(order, str) else list(order)
        if depth is None:
            depth = (int(voxels.max()) + 1).bit_length()
        self.serialized_depth = depth
        if shuffle_orders:
            orders = shuffled(orders)
        self.order = order
        self.serialized_code = self.batch << 3 * depth | encode_all(voxels, orders, depth)
        self.serialized_order = self.serialized_code.argsort(stable=True)
        self.serialized_inverse = self.serialized_order.argsort()


def shuffled(orders: Sequence[str], generator: torch.Generator | None = None) -> list[str]:
    """In a random order, drawn from `generator` or else from torch's global CPU generator."""
    return [orders[place] for place in torch.randperm(len(orders), generator=generator).tolist()]


class PointModule(nn.Module):
    """A module that `PointSequential` gives the whole `Point`."""


class PointSequential(PointModule, nn.Sequential):
    """Runs its modules in turn. A `PointModule` gets the `Point`, and any other module its `feat`."""

    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__(*modules or [OrderedDict()])
        for name, module in named.items():
            self.add(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        self.add_module(str(len(self)) if name is None else name, module)

    def forward(self, point: Any) -> Any:
        for module in self:
            if isinstance(module, PointModule) or not isinstance(point, Point):
                point = module(point)
            else:
                point.feat = module(point.feat)
        return point
