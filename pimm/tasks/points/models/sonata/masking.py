"""Masks cubes of each view at random.

The random numbers are hashes of a seed for each view. So a view's mask is the same in any batch, and all views are
masked at once without a generator.
"""

import torch
from torch import Tensor

from pimm.tasks.points.models.point import cloud_index, group_reduce, offset2bincount

_HASH_BITS = 46
_UNIFORM_BITS = 23


def scramble(values: Tensor) -> Tensor:
    """SplitMix64's finaliser, on int64. Its multipliers are written as the signed numbers with the same bits."""
    values = (values ^ values >> 30 & (1 << 34) - 1) * -0x40A7B892E31B1A47
    values = (values ^ values >> 27 & (1 << 37) - 1) * -0x6B2FB644ECCEEE15
    return values ^ values >> 31 & (1 << 33) - 1


def fingerprints(coord: Tensor, offset: Tensor) -> Tensor:
    """One int64 for each view, from its coordinates."""
    x, y, z = coord.float().contiguous().view(torch.int32).long().unbind(1)
    hashes = scramble(scramble(x.add(y, alpha=1 << 32)) + z)
    return offset.new_zeros(len(offset)).index_add_(0, cloud_index(offset, len(coord)), hashes)


def mask_cubes(coord: Tensor, offset: Tensor, seeds: Tensor, size: float, ratio: float) -> Tensor:
    """(N,): the points in floor(`ratio` × occupied) of each view's cubes of side `size`."""
    view = cloud_index(offset, len(coord))
    corners = group_reduce(coord, view, len(offset), "amin")
    x, y, z = ((coord - corners[view]) / size).floor().long().unbind(1)
    hashes = scramble(scramble(z.add(y, alpha=1 << 21).add_(x, alpha=1 << 42)) + seeds[view])
    # Sorted by view and hash, each view's cubes come in a random order.
    keys, order = (hashes & (1 << _HASH_BITS) - 1).add_(view, alpha=1 << _HASH_BITS).sort()
    is_new = (keys.diff(prepend=keys[:1] - 1) != 0).long()
    occupied = torch.zeros_like(offset).index_add_(0, view, is_new)
    limits = occupied.cumsum(0) - occupied + (occupied.double() * ratio).floor().long()
    is_masked = is_new.cumsum(0) <= limits[view]
    return torch.empty_like(is_masked).scatter_(0, order, is_masked)


def gaussian_noise(offset: Tensor, seeds: Tensor, size: int) -> Tensor:
    """float32 (size, 3), standard normal."""
    view = cloud_index(offset, size)
    place = torch.arange(size, device=offset.device) - (offset - offset2bincount(offset))[view]
    counters = 3 * place[:, None] + torch.arange(3, device=offset.device)
    bits = scramble(scramble(counters) - seeds[view, None]) & (1 << _UNIFORM_BITS) - 1
    return torch.special.ndtri((bits.float() + 0.5) / (1 << _UNIFORM_BITS))
