"""Submanifold sparse convolution (arXiv 1706.01307) in plain PyTorch.

Two kernels sit behind `convolve`. On the CPU, where arithmetic is what costs, each tap of the kernel multiplies only
the pairs of points that it joins. On a device, where launches cost, all taps are one gather and one matrix product.
Neither stores gathered features for the backward pass.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

#: A gather makes at most this many numbers at a time.
_GATHERED_NUMBERS = 2**27


class Tap(NamedTuple):
    """Point `targets[i]` reads point `sources[i]` through entry `number` of the flattened kernel."""

    number: int
    sources: Tensor
    targets: Tensor


@dataclass
class Neighbours:
    """Which point each point reads through each tap of a kernel.

    At the centre a point reads itself. Of several points in one voxel, the neighbouring voxels read the first.
    """

    #: int32 (taps, N), with N where the voxel is empty.
    table: Tensor
    #: (N,): the first point in each point's voxel. None if each voxel holds one point.
    firsts: Tensor | None

    @cached_property
    def taps(self) -> list[Tap]:
        """The taps that join any pair, but for the centre."""
        taps = []
        for number, sources in enumerate(self.table):
            (targets,) = (sources < len(sources)).nonzero(as_tuple=True)
            if len(targets) and number != len(self.table) // 2:
                taps.append(Tap(number, sources.index_select(0, targets).long(), targets))
        return taps

    @cached_property
    def by_point(self) -> Tensor:
        """(N, taps)"""
        return self.table.T.contiguous()

    @cached_property
    def readers(self) -> Tensor:
        """(N, taps): who reads each point through each tap, which is its neighbour on the opposite side.

        With shared voxels that is a whole voxel. Entry N + 1 + i then stands for all points whose first is i.
        """
        opposite = self.by_point.flip(1)
        if self.firsts is None:
            return opposite
        size = len(opposite)
        points = torch.arange(size, device=opposite.device, dtype=opposite.dtype)
        is_read = (self.firsts == points)[:, None] & (opposite < size)
        readers = torch.where(is_read, opposite + (size + 1), size)
        readers[:, opposite.shape[1] // 2] = points
        return readers


def voxel_keys(voxels: Tensor, batch: Tensor, extent: int) -> Tensor:
    """One integer per point that ascends with (cloud, x, y, z), for coordinates (..., N, 3) below `extent`."""
    x, y, z = voxels.unbind(-1)
    return z.add(y, alpha=extent).add_(x, alpha=extent**2).add_(batch, alpha=extent**3)


def find_neighbours(
    voxels: Tensor, batch: Tensor, extent: int, kernel_size: int, has_shared_voxels: bool = True
) -> Neighbours:
    """For int64 `voxels` (N, 3) below `extent`, each in the cloud `batch` (N,)."""
    size = len(voxels)
    radius = kernel_size // 2
    extent += radius  # An empty margin, so that a step off one row meets nothing in the next.
    keys, order = voxel_keys(voxels, batch, extent).sort(stable=True)
    # One more entry, which no search finds, lets a place run off the end.
    ended_keys = F.pad(keys, (0, 1), value=-(2**62))
    ended_order = F.pad(order.int(), (0, 1), value=size)
    if has_shared_voxels:
        following = F.pad(torch.searchsorted(keys, keys, right=True), (0, 1), value=size)

    # One search finds the foot of each column of the kernel. The column's voxels follow it in the sorted keys.
    steps = range(-radius, radius + 1)
    feet = torch.tensor([[(x * extent + y) * extent - radius] for x in steps for y in steps], device="cpu")
    wanted = keys + feet.to(keys.device, non_blocking=True)  # (columns, N)
    place = torch.searchsorted(keys, wanted)
    layers = []
    for step in steps:
        is_found = _take(ended_keys, place) == wanted
        layers.append(torch.where(is_found, _take(ended_order, place), ended_order[-1]))
        if step < radius:
            place = torch.where(is_found, _take(following, place), place) if has_shared_voxels else place.add_(is_found)
            wanted += 1

    ranks = torch.empty_like(order).scatter_(0, order, torch.arange(size, device=order.device))
    table = torch.stack(layers, dim=1).view(kernel_size**3, size).gather(1, ranks.expand(kernel_size**3, size))
    if not has_shared_voxels:
        return Neighbours(table, None)
    firsts = table[len(table) // 2].clone()
    table[len(table) // 2] = torch.arange(size, device=order.device)
    return Neighbours(table, firsts)


def _take(values: Tensor, places: Tensor) -> Tensor:
    return values.index_select(0, places.reshape(-1)).view(places.shape)


def convolve(features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
    """`features` (N, in) and `weight` (out, taps, in) give (N, out)."""
    kernel = ConvolveByTap if features.device.type == "cpu" else ConvolveByGather
    return kernel.apply(features, weight, neighbours)


class ConvolveByTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.taps = neighbours.taps
        output = features @ weight[:, weight.shape[1] // 2].T
        for number, sources, targets in ctx.taps:
            output.index_add_(0, targets, features.index_select(0, sources) @ weight[:, number].T)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        centre = weight.shape[1] // 2
        of_features = None
        of_weight = None
        if ctx.needs_input_grad[0]:
            of_features = gradient @ weight[:, centre]
        if ctx.needs_input_grad[1]:
            is_complete = len(ctx.taps) + 1 == weight.shape[1]
            of_weight = torch.empty_like(weight) if is_complete else torch.zeros_like(weight)
            of_weight[:, centre].addmm_(gradient.T, features, beta=0)
        for number, sources, targets in ctx.taps:
            arriving = gradient.index_select(0, targets)
            if of_features is not None:
                of_features.index_add_(0, sources, arriving @ weight[:, number])
            if of_weight is not None:
                of_weight[:, number].addmm_(arriving.T, features.index_select(0, sources), beta=0)
        return of_features, of_weight, None


class ConvolveByGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.neighbours = neighbours
        padded = F.pad(features, (0, 0, 0, 1))
        output = features.new_empty(len(features), len(weight))
        for rows in _chunks(neighbours.by_point, features.shape[1]):
            torch.mm(_gathered(padded, neighbours.by_point[rows]), weight.flatten(1).T, out=output[rows])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        neighbours = ctx.neighbours
        parts = []  # Of the weight's gradient, one for each chunk.
        if not ctx.needs_input_grad[0]:  # The stem, whose input is far narrower than its gradient.
            padded = F.pad(features, (0, 0, 0, 1))
            for rows in _chunks(neighbours.by_point, features.shape[1]):
                parts.append(gradient[rows].T @ _gathered(padded, neighbours.by_point[rows]))
            return None, _sum(parts).view_as(weight), None

        # One gather of the gradients that arrive at each point serves both results.
        padded = F.pad(gradient, (0, 0, 0, 1))
        if neighbours.firsts is not None:
            padded = torch.cat([padded, torch.zeros_like(gradient).index_add_(0, neighbours.firsts, gradient)])
        by_tap = weight.transpose(0, 1).flatten(0, 1)  # (taps * out, in)
        of_features = features.new_empty(features.shape)
        for rows in _chunks(neighbours.readers, gradient.shape[1]):
            arriving = _gathered(padded, neighbours.readers[rows])
            torch.mm(arriving, by_tap, out=of_features[rows])
            if ctx.needs_input_grad[1]:
                parts.append(arriving.T @ features[rows])
        if not parts:
            return of_features, None, None
        return of_features, _sum(parts).unflatten(0, (-1, len(weight))).transpose(0, 1), None


def _sum(parts: list[Tensor]) -> Tensor:
    """In one reduction, which adds half-precision numbers in float32."""
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(dim=0)


def _chunks(table: Tensor, channels: int) -> list[slice]:
    step = max(_GATHERED_NUMBERS // (table.shape[1] * channels), 1)
    return [slice(start, start + step) for start in range(0, len(table), step)]


def _gathered(values: Tensor, table: Tensor) -> Tensor:
    """(rows, taps * channels)"""
    return values.index_select(0, table.flatten()).view(len(table), -1)


class SubmanifoldConv3d(nn.Module):
    """A zero-padded `conv3d` that is evaluated at occupied voxels only. `weight` is (out, x, y, z, in), as spconv's."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, bias: bool = True) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.weight = nn.Parameter(torch.empty(out_channels, *[kernel_size] * 3, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, features: Tensor, neighbours: Neighbours) -> Tensor:
        weight = self.weight.flatten(1, 3)
        if torch.is_autocast_enabled(features.device.type):
            dtype = torch.get_autocast_dtype(features.device.type)
            features = features.to(dtype)
            weight = weight.to(dtype)
        output = convolve(features, weight, neighbours)
        if self.bias is None:
            return output
        return output + self.bias.to(output.dtype)
