"""Submanifold sparse convolution (arXiv 1706.01307) in plain PyTorch.

A neighbour map lists, for each tap of the kernel, the pairs of points that it joins. Only those pairs are multiplied,
and the backward pass gathers their features again instead of storing them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Tap(NamedTuple):
    """Point `targets[i]` reads point `sources[i]` through entry `number` of the flattened kernel."""

    number: int
    sources: Tensor
    targets: Tensor


def voxel_keys(voxels: Tensor, batch: Tensor, extent: int) -> Tensor:
    """One integer per point that ascends with (cloud, x, y, z), for coordinates below `extent`."""
    x, y, z = voxels.unbind(1)
    return ((batch * extent + x) * extent + y) * extent + z


def neighbour_map(voxels: Tensor, batch: Tensor, extent: int, kernel_size: int) -> list[Tap]:
    """The taps that join any pair, but for the centre, at which each point reads itself.

    Of several points in one voxel, as `mix_prob` makes them, the neighbouring voxels read the first.
    """
    radius, size = kernel_size // 2, len(voxels)
    extent += radius  # An empty margin, so that a step off one row meets nothing in the next.
    keys, order = voxel_keys(voxels, batch, extent).sort(stable=True)
    next_voxel = torch.searchsorted(keys, keys, right=True, out_int32=True)
    ended_keys = torch.cat([keys, keys.new_full((1,), torch.iinfo(torch.int64).max)])
    next_voxel = torch.cat([next_voxel, next_voxel.new_full((1,), size)])
    steps = torch.arange(-radius, radius + 1, device=keys.device)
    # One search finds the foot of each column of the kernel. The column's voxels follow it in the sorted keys.
    wanted = keys + ((steps[:, None] * extent + steps) * extent - radius).reshape(-1, 1)  # (columns, N)
    place = torch.searchsorted(keys, wanted, out_int32=True)
    table = place.new_empty(kernel_size**2, kernel_size, size)
    for height in range(kernel_size):
        is_found = _take(ended_keys, place) == wanted + height
        table[:, height] = torch.where(is_found, place, -1)
        place = torch.where(is_found, _take(next_voxel, place), place)
    table = table.view(kernel_size**3, size)
    table[kernel_size**3 // 2] = -1
    numbers, targets = (table >= 0).nonzero(as_tuple=True)
    counts = torch.searchsorted(numbers.contiguous(), torch.arange(len(table) + 1, device=keys.device)).diff().tolist()
    pairs = zip(_take(order, table[numbers, targets]).split(counts), _take(order, targets).split(counts), strict=True)
    return [Tap(number, *pair) for number, pair in enumerate(pairs) if counts[number]]


def _take(values: Tensor, places: Tensor) -> Tensor:
    return values.index_select(0, places.reshape(-1)).view(places.shape)


class _Convolve(torch.autograd.Function):
    """`features` (N, in) and `weight` (out, taps, in) give (N, out)."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, taps: list[Tap]) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.taps = taps
        output = features @ weight[:, weight.shape[1] // 2].T
        for number, sources, targets in taps:
            output.index_add_(0, targets, features.index_select(0, sources) @ weight[:, number].T)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, weight = ctx.saved_tensors
        centre, gradient = weight.shape[1] // 2, gradient.contiguous()
        of_features = gradient @ weight[:, centre] if ctx.needs_input_grad[0] else None
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        if of_weight is not None:
            of_weight[:, centre].addmm_(gradient.T, features)
        for number, sources, targets in ctx.taps:
            arriving = gradient.index_select(0, targets)
            if of_features is not None:
                of_features.index_add_(0, sources, arriving @ weight[:, number])
            if of_weight is not None:
                of_weight[:, number].addmm_(arriving.T, features.index_select(0, sources))
        return of_features, of_weight, None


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

    def forward(self, features: Tensor, taps: list[Tap]) -> Tensor:
        weight, device = self.weight.flatten(1, 3), features.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            features, weight = features.to(dtype), weight.to(dtype)
        output = _Convolve.apply(features, weight, taps)
        return output if self.bias is None else output + self.bias.to(output.dtype)
