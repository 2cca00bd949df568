"""Finds each point's nearest point in another cloud, within a radius, through a grid of that size."""

import torch
from torch import Tensor

from pimm.tasks.points.models.point import group_reduce
from pimm.tasks.points.models.sparse_conv import voxel_keys

_EXTENT = 2**16
_CANDIDATES_PER_CHUNK = 2**22


def nearest_within(
    queries: Tensor, query_clouds: Tensor, points: Tensor, point_clouds: Tensor, clouds: int, radius: float
) -> Tensor:
    """For each of `queries` (M, 3), the row of the nearest of `points` (N, 3) in the cloud that it names, or -1.

    The host waits once, for the number of candidates. Ties go to the earlier row.
    """
    corners = group_reduce(points, point_clouds, clouds, "amin")

    def keys_of(coord: Tensor, cloud: Tensor) -> Tensor:
        # Cells beyond the grid are merged with its outermost, which only adds candidates.
        cells = ((coord - corners[cloud]) / radius).floor_().clamp_(0, _EXTENT - 3).long() + 1
        return voxel_keys(cells, cloud, _EXTENT)

    keys, order = keys_of(points, point_clouds).sort(stable=True)
    steps = torch.arange(-1, 2, device=keys.device)
    # The three cells of a column follow each other in the sorted keys.
    middles = keys_of(queries, query_clouds)[:, None] + ((steps[:, None] * _EXTENT + steps) * _EXTENT).flatten()
    starts = torch.searchsorted(keys, middles - 1)  # (M, 9)
    sizes = torch.searchsorted(keys, middles + 1, right=True) - starts

    totals = sizes.sum(dim=1).cumsum(0).cpu()
    cuts = torch.searchsorted(totals, torch.arange(0, int(totals[-1]), _CANDIDATES_PER_CHUNK), right=True).tolist()
    bounds = sorted({0, *cuts, len(queries)})
    parts = []
    for first, end in zip(bounds, bounds[1:], strict=False):
        count = int(totals[end - 1] - (totals[first - 1] if first else 0))
        rows = slice(first, end)
        parts.append(_nearest_candidate(queries[rows], points, order, starts[rows], sizes[rows], count, radius))
    return torch.cat(parts)


def _nearest_candidate(
    queries: Tensor, points: Tensor, order: Tensor, starts: Tensor, sizes: Tensor, count: int, radius: float
) -> Tensor:
    sizes = sizes.flatten()
    column = torch.repeat_interleave(sizes, output_size=count)
    shifts = starts.flatten() - (sizes.cumsum(0) - sizes)
    candidates = order.index_select(0, torch.arange(count, device=sizes.device) + shifts.index_select(0, column))
    query = column.div_(starts.shape[1], rounding_mode="floor")
    distances = (points.index_select(0, candidates) - queries.index_select(0, query)).square_().sum(dim=1)
    least = distances.new_full((len(queries),), radius**2).scatter_reduce_(0, query, distances, "amin")
    candidates.masked_fill_(distances != least.index_select(0, query), len(points))
    nearest = candidates.new_full((len(queries),), len(points)).scatter_reduce_(0, query, candidates, "amin")
    return nearest.masked_fill_(least >= radius**2, -1)
