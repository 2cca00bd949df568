"""The geometry of a batch at one resolution, worked out once and shared by all the blocks that run there."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pimm.tasks.points.models.curves import encode
from pimm.tasks.points.models.point import Point, group_reduce, offset2bincount
from pimm.tasks.points.models.sparse_conv import Tap, neighbour_map

MAX_DEPTH = 16


class Patches(NamedTuple):
    """Runs of points along a curve, which attend to each other."""

    #: (patches, width): the points of each patch.
    points: Tensor
    #: (N,): where each point's own result lies among the flattened patches.
    slots: Tensor
    #: (patches, 1, 1, width): False where a cloud is too small to fill its patch. None if none is.
    mask: Tensor | None


class Level:
    """`point`'s voxels, to be walked along the curves in `orders`.

    Each cloud has the curve depth and the patch size that it would have alone. `depths` overrides the former.
    """

    def __init__(self, point: Point, orders: Sequence[str], depths: Sequence[int] | None = None) -> None:
        self.point = point
        self.orders = orders
        self.voxels, self.batch = point.voxels().long(), point.batch.long()
        self._sizes = offset2bincount(point.offset).long()
        reach = group_reduce(
            torch.stack([self.voxels.amax(1), -self.voxels.amin(1)], 1), self.batch, len(self._sizes), "amax"
        )
        self.sizes, largest, below_zero = torch.cat([self._sizes[None], reach.T]).tolist()
        self.depths = [(value + 1).bit_length() for value in largest] if depths is None else depths
        self.depth = max(self.depths)
        if max(below_zero) > 0:
            raise ValueError(f"grid_coord holds {-max(below_zero)}, and must count from 0, as GridSample's does.")
        if self.depth > MAX_DEPTH or 3 * (self.depth + 1) + len(self.sizes).bit_length() > 63:
            raise ValueError(
                f"The batch has {len(self.sizes)} clouds of up to {max(largest) + 1:,} voxels across, and a cloud may "
                f"span {2**MAX_DEPTH - 1:,}. Raise grid_size, or cut the clouds into tiles."
            )
        self._codes: dict[str, Tensor] = {}
        self._neighbours: dict[int, list[Tap]] = {}
        self._patches: dict[tuple[str, int], Patches] = {}

    def per_point(self, values: Sequence[int]) -> Tensor:
        """One value per cloud as one per point."""
        return torch.tensor(values).to(self.batch.device, non_blocking=True)[self.batch]

    def codes(self, curve: str) -> Tensor:
        """Each point's place on the curve through its own cloud."""
        if curve not in self._codes:
            self._codes[curve] = encode(self.voxels, curve, self.depth, self.per_point(self.depths))
        return self._codes[curve]

    def neighbours(self, kernel_size: int) -> list[Tap]:
        if kernel_size not in self._neighbours:
            self._neighbours[kernel_size] = neighbour_map(self.voxels, self.batch, 2**self.depth, kernel_size)
        return self._neighbours[kernel_size]

    def patches(self, block_index: int, patch_size: int) -> Patches:
        """The patches for a stage's block of this number. Blocks take the curves in turn."""
        key = self.orders[block_index % len(self.orders)], patch_size
        if key not in self._patches:
            self._patches[key] = self._cut(*key)
        return self._patches[key]

    def _cut(self, curve: str, patch_size: int) -> Patches:
        """A cloud's last patch is moved back until it is full. The points that it borrows keep their earlier patch."""
        width, sizes, device = min(patch_size, max(self.sizes)), self._sizes, self.batch.device
        order = (self.batch << 3 * self.depth | self.codes(curve)).argsort(stable=True)
        counts = (sizes + width - 1) // width
        first_point, first_patch = sizes.cumsum(0) - sizes, counts.cumsum(0) - counts
        total = sum(-(-size // width) for size in self.sizes)
        cloud = torch.repeat_interleave(counts, output_size=total)
        number, size = torch.arange(total, device=device) - first_patch[cloud], sizes[cloud]
        start = torch.minimum(number * width, size - width).clamp(min=0)
        places = start[:, None] + torch.arange(width, device=device)  # (patches, width), from the cloud's start
        mask = (places < size[:, None])[:, None, None] if min(self.sizes) < width else None
        points = order[first_point[cloud, None] + torch.minimum(places, size[:, None] - 1)]

        place = torch.arange(len(order), device=device) - first_point[self.batch]
        patch = first_patch[self.batch] + place // width
        slots = torch.empty_like(order).scatter_(0, order, patch * width + place - start[patch])
        return Patches(points, slots, mask)
