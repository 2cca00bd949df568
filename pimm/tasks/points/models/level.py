"""The geometry of a batch at one resolution, worked out once and shared by all the blocks that run there.

The host needs to know each level's sizes. `measure` reads them for all levels in one transfer, and nothing after that
waits for the device.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pimm.tasks.points.models.curves import MAX_DEPTH, encode_all
from pimm.tasks.points.models.point import Point, group_reduce
from pimm.tasks.points.models.sparse_conv import Neighbours, find_neighbours, voxel_keys


class Shape(NamedTuple):
    """What the host knows of a level, cloud by cloud."""

    sizes: list[int]
    #: The curves run through a cube with a side of 2**depth.
    depths: list[int]
    #: Whether some voxel holds several points.
    has_shared_voxels: bool = False


class Patches(NamedTuple):
    """Runs of points along a curve, which attend to each other."""

    #: (patches, width): the points of each patch.
    points: Tensor
    #: (N,): where each point's result lies among the flattened patches.
    slots: Tensor
    #: (patches, 1, 1, width): False where a cloud is too small to fill its patch. None if none is.
    mask: Tensor | None


def measure(point: Point, strides: Sequence[int], along_curves: bool) -> list[Shape]:
    """The shape of the input, and of the level after each stride.

    Pooling `along_curves` drops digits of the places, and leaves a cloud that has too few as it is.
    """
    voxels = point.voxels().long()
    batch = point.batch.long()
    clouds = len(point.offset)
    if clouds.bit_length() + 3 * MAX_DEPTH > 63:
        raise ValueError(f"The batch has {clouds:,} clouds, and may have {2 ** (63 - 3 * MAX_DEPTH) - 1:,}.")
    reach = group_reduce(torch.stack([voxels.amax(1), -voxels.amin(1)], 1), batch, clouds, "amax")
    largest = reach[:, 0]

    divisors = [torch.ones_like(largest)]  # By level and cloud: the side of its voxels, in the input's.
    cube = 2 ** torch.frexp((largest + 1).float()).exponent.long()
    for stride in strides:
        pooled = divisors[-1] * stride
        divisors.append(torch.where(pooled <= cube, pooled, divisors[-1]) if along_curves else pooled)
    divisor = torch.stack(divisors)
    cells = voxels // divisor[:, batch, None]
    keys = voxel_keys(cells, batch, 2**MAX_DEPTH).sort().values
    is_new = keys.diff(prepend=keys[:, :1] - 1) != 0
    occupied = torch.zeros_like(divisor).index_add_(1, batch, is_new.long())

    table = torch.cat([reach.T, point.offset[None], divisor, occupied]).tolist()
    _check_extent(max(table[0]), max(table[1]), clouds)
    return _shapes(table[0], table[2], table[3 : 3 + len(divisors)], table[3 + len(divisors) :], along_curves)


def _check_extent(largest: int, below_zero: int, clouds: int) -> None:
    if below_zero > 0:
        raise ValueError(f"grid_coord holds {-below_zero}, and must count from 0, as GridSample's does.")
    depth = (largest + 1).bit_length()
    if depth > MAX_DEPTH or 3 * (depth + 1) + clouds.bit_length() > 63:
        raise ValueError(
            f"The batch has {clouds} clouds of up to {largest + 1:,} voxels across, and a cloud may "
            f"span {2**MAX_DEPTH - 1:,}. Raise grid_size, or cut the clouds into tiles."
        )


def _shapes(
    largest: list[int], offset: list[int], divisors: list[list[int]], occupied: list[list[int]], along_curves: bool
) -> list[Shape]:
    shapes = []
    for level_divisors, sizes in zip(divisors, occupied, strict=True):
        pairs = list(zip(largest, level_divisors, strict=True))
        if along_curves:
            depths = [(value + 1).bit_length() - (divisor.bit_length() - 1) for value, divisor in pairs]
        else:
            depths = [(value // divisor + 1).bit_length() for value, divisor in pairs]
        shapes.append(Shape(sizes, depths))
    input_sizes = [end - start for start, end in zip([0, *offset], offset, strict=False)]
    return [Shape(input_sizes, shapes[0].depths, input_sizes != shapes[0].sizes), *shapes[1:]]


class Level:
    """`point`'s voxels, to be walked along the curves in `orders`. `shapes` are its own and the coarser levels'.

    Each cloud has the curve depth and the patch size that it would have alone.
    """

    def __init__(self, point: Point, orders: Sequence[str], shapes: Sequence[Shape]) -> None:
        self.point = point
        self.orders = orders
        self.shape, *self.coarser_shapes = shapes
        self.voxels = point.voxels().long()
        self.batch = point.batch.long()
        self.depth = max(self.shape.depths)
        #: What training shuffles the curves with. None is torch's global generator.
        self.generator: torch.Generator | None = None
        self._curves = sorted(set(orders))
        self._neighbours: dict[int, Neighbours] = {}
        self._layouts: dict[int, Patches] = {}
        self._patches: dict[tuple[str, int], Patches] = {}

    def upload(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values).to(self.batch.device, non_blocking=True)

    def per_point(self, values: Sequence[int]) -> Tensor:
        """One value per cloud as one per point."""
        return self.upload(values)[self.batch]

    @cached_property
    def _keys(self) -> Tensor:
        places = encode_all(self.voxels, self._curves, self.depth, self.per_point(self.shape.depths))
        return places.add_(self.batch, alpha=1 << 3 * self.depth)

    def keys(self, curve: str) -> Tensor:
        """Each point's cloud and, in the last 3 * `depth` bits, its place on the curve through that cloud."""
        return self._keys[self._curves.index(curve)]

    def neighbours(self, kernel_size: int) -> Neighbours:
        if kernel_size not in self._neighbours:
            self._neighbours[kernel_size] = find_neighbours(
                self.voxels, self.batch, 2**self.depth, kernel_size, self.shape.has_shared_voxels
            )
        return self._neighbours[kernel_size]

    def patches(self, block_index: int, patch_size: int) -> Patches:
        """The patches for a stage's block of this number. Blocks take the curves in turn."""
        curve = self.orders[block_index % len(self.orders)]
        if patch_size not in self._layouts:
            self._layouts[patch_size] = self._lay_out(patch_size)
        if (curve, patch_size) not in self._patches:
            ranks, slots, mask = self._layouts[patch_size]
            order = self.keys(curve).argsort(stable=True)
            self._patches[curve, patch_size] = Patches(
                order.take(ranks), torch.empty_like(order).scatter_(0, order, slots), mask
            )
        return self._patches[curve, patch_size]

    def _lay_out(self, patch_size: int) -> Patches:
        """The patches of points that are sorted along a curve.

        A cloud's last patch is moved back until it is full. The points that it borrows keep their earlier patch.
        """
        sizes = self.shape.sizes
        width = min(patch_size, max(sizes))
        patches = []  # For each: its first point, its cloud's last point, and how many points it borrows.
        first = 0
        for size in sizes:
            for start in range(0, size, width):
                moved = max(min(start, size - width), 0)
                patches.append((first + moved, first + size - 1, start - moved))
            first += size
        starts, lasts, borrowed = self.upload(patches)[:, :, None].unbind(1)

        columns = torch.arange(width, device=starts.device)
        ranks = starts + columns
        is_filled = ranks <= lasts
        # Counted along the patches, the points that are neither borrowed nor padding are all points in their order.
        counted = (is_filled & (columns >= borrowed)).flatten().cumsum(0)
        slots = torch.searchsorted(counted, torch.arange(1, first + 1, device=starts.device))
        mask = is_filled[:, None, None] if min(sizes) < width else None
        return Patches(torch.minimum(ranks, lasts), slots, mask)
