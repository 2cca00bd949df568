"""Finds the points that lie far from all others, such as a bird, noise under the ground, or one at (0, 0, 0).

They are kept from the model altogether. Even with robust statistics, one more point would move the voxel grid and the
patches of attention, and so change the classes of other points.
"""

import numpy as np

from pimm.tasks.points.data.tiles import cut_tiles

#: A group of at most this many points is stray if the cells around it are empty.
_LARGEST_GROUP = 3
#: The side of those cells, in point spacings, before it is rounded to a power of two.
_CELL_SPACINGS = 8
#: Where more points than this share seem isolated, the scan is just sparse there, and the cells are enlarged.
_LARGEST_SHARE = 0.002
#: Any number of points is stray beyond this many spacings from the middle, and this many extents of the cloud.
_FARTHEST_SPACINGS = 4096
_FARTHEST_EXTENTS = 20
_FEWEST_POINTS = 32
_SAMPLE_POINTS = 200_000
_AXIS_BITS = 21
_POINTS_PER_CHUNK = 1_000_000


def point_spacing(coord: np.ndarray, rows: np.ndarray) -> float:
    """The median distance to the nearest neighbour, in five tiles across the cloud. 0 for fewer than two places."""
    from scipy.spatial import KDTree

    tiles = cut_tiles(coord, max(len(rows) // 1000, 20_000), None, rows)
    distances = []
    for tile in tiles[:: max(-(-len(tiles) // 5), 1)]:
        places = np.unique(coord[tile], axis=0)
        if len(places) > 1:
            distances.append(KDTree(places).query(places, k=[2])[0])
    return float(np.median(np.concatenate(distances))) if distances else 0.0


def find_strays(coord: np.ndarray, rows: np.ndarray, spacing: float) -> np.ndarray:
    """Which of these rows of `coord` are stray, as a mask over `rows`."""
    is_stray = np.zeros(len(rows), dtype=bool)
    if len(rows) < _FEWEST_POINTS or spacing == 0:
        return is_stray
    low, middle, high = np.quantile(coord[rows[:: len(rows) // _SAMPLE_POINTS + 1]], [0.02, 0.5, 0.98], axis=0)
    reach = np.maximum(_FARTHEST_EXTENTS * (high - low), _FARTHEST_SPACINGS * spacing)
    # A power of two, and a grid that starts at 0, so that one more point moves no cell.
    side = 2.0 ** np.round(np.log2(_CELL_SPACINGS * spacing))

    keys = np.empty(len(rows), dtype=np.int64)
    is_zero = np.empty(len(rows), dtype=bool)
    for start in range(0, len(rows), _POINTS_PER_CHUNK):
        part = slice(start, start + _POINTS_PER_CHUNK)
        points = coord[rows[part]].astype(np.float64)
        is_stray[part] = (np.abs(points - middle) > reach).any(axis=1)
        is_zero[part] = ~points.any(axis=1)
        keys[part] = _keys(np.floor(points / side) - np.floor(middle / side / 2**10) * 2**10)
    # Scanners write (0, 0, 0) for a pulse without a return.
    if np.count_nonzero(is_zero) > _LARGEST_GROUP:
        is_stray |= is_zero
    return is_stray | _isolated(keys)


def _isolated(keys: np.ndarray) -> np.ndarray:
    """Which points have almost no others in the 27 cells around them, and lie outside the scene.

    A lone point between the ground and the treetops is an ordinary return.
    """
    cells, counts = np.unique(keys, return_counts=True)
    most = max(_LARGEST_SHARE * len(keys), 2 * _LARGEST_GROUP)
    coarse = cells
    while True:
        occupied, members = np.unique(coarse, return_inverse=True)
        is_lonely = _are_lonely(occupied, np.bincount(members, counts))[members]
        if counts[is_lonely].sum() <= most:
            is_lonely[is_lonely] = ~_are_enclosed(coarse[is_lonely], np.unique(coarse[~is_lonely]))
            return np.isin(keys, cells[is_lonely])
        coarse = _halved(coarse)


def _are_lonely(cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
    candidates = np.flatnonzero(counts <= _LARGEST_GROUP)
    around = np.zeros(len(candidates))
    for x, y, z in np.ndindex(3, 3, 3):
        wanted = cells[candidates] + ((x - 1 << 2 * _AXIS_BITS) + (y - 1 << _AXIS_BITS) + z - 1)
        places = np.searchsorted(cells, wanted).clip(max=len(cells) - 1)
        around += counts[places] * (cells[places] == wanted)
    is_lonely = np.zeros(len(cells), dtype=bool)
    is_lonely[candidates] = around <= _LARGEST_GROUP
    return is_lonely


def _are_enclosed(cells: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """Which `cells` have one of the `solid` ones above them and one below, in the nine columns around them."""
    ended = np.append(solid, -1)
    has_above = np.zeros(len(cells), dtype=bool)
    has_below = np.zeros(len(cells), dtype=bool)
    for x, y in np.ndindex(3, 3):
        wanted = cells + ((x - 1 << 2 * _AXIS_BITS) + (y - 1 << _AXIS_BITS))
        places = np.searchsorted(solid, wanted)
        has_above |= ended[places] >> _AXIS_BITS == wanted >> _AXIS_BITS
        has_below |= ended[places - 1] >> _AXIS_BITS == wanted >> _AXIS_BITS
    return has_above & has_below


def _keys(cells: np.ndarray) -> np.ndarray:
    """One integer for each cell (N, 3), counted from the cloud's middle."""
    half = 2 ** (_AXIS_BITS - 1)
    x, y, z = (cells.clip(2 - half, half - 2).astype(np.int64) + half).T
    return x << 2 * _AXIS_BITS | y << _AXIS_BITS | z


def _halved(keys: np.ndarray) -> np.ndarray:
    """The keys of the cells with twice the side."""
    lowest_bits = 1 << 2 * _AXIS_BITS | 1 << _AXIS_BITS | 1
    return (keys & ~lowest_bits) >> 1
