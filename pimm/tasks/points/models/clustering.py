"""Connected components of the points that lie closer to each other than a radius, without listing all pairs.

The points are put in cells so small that each is connected within. Most pairs of neighbouring cells are then settled by
their bounding boxes or their first points. Only the rest need a search for the nearest point, so time and memory stay
about linear however densely the points pile up.
"""

import numpy as np

_POINTS_PER_SEARCH = 1_000_000


def connected_components(points: np.ndarray, groups: np.ndarray, radius: float) -> np.ndarray:
    """A label (N,) for each of `points` (N, 3), in the order of the components' first points.

    Points are linked only within their group.
    """
    from scipy.spatial import KDTree

    if len(points) == 0:
        return np.empty(0, dtype=np.int64)
    points = points.astype(np.float64) / radius
    # As a fourth coordinate, the group keeps cells three apart, where neighbours are at most two apart.
    places = np.column_stack([3 * groups, np.floor(points * (3**0.5 * 1.000001))])
    order = np.lexsort(places.T)
    points = points[order]
    is_first = np.append(True, np.diff(places[order], axis=0).any(axis=1))
    starts = np.flatnonzero(is_first)

    pairs = KDTree(places[order[starts]]).query_pairs(2.5, p=np.inf, output_type="ndarray")
    is_linked = _are_near(points[starts[pairs[:, 0]]] - points[starts[pairs[:, 1]]])
    components = _join(np.arange(len(starts)), pairs[is_linked])

    pairs = pairs[components[pairs[:, 0]] != components[pairs[:, 1]]]
    low = np.minimum.reduceat(points, starts)[pairs]
    high = np.maximum.reduceat(points, starts)[pairs]
    pairs = pairs[_are_near((low.max(axis=1) - high.min(axis=1)).clip(min=0))]
    components = _join_by_search(points, np.append(starts, len(points)), components, pairs)

    labels = np.empty(len(points), dtype=np.int64)
    labels[order] = components[is_first.cumsum() - 1]
    _, firsts, labels = np.unique(labels, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[labels]


def _are_near(differences: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", differences, differences) < 1


def _join(components: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cells' components, once these pairs of cells are linked."""
    from scipy import sparse

    size = len(components)
    first, second = components[pairs].T
    links = sparse.coo_matrix((np.ones(len(pairs), dtype=bool), (first, second)), shape=(size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1][components]


def _join_by_search(points: np.ndarray, bounds: np.ndarray, components: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each pair of cells, looks for a point of the fuller one near any point of the other."""
    from scipy.spatial import KDTree

    if len(pairs) == 0:
        return components
    sizes = np.diff(bounds)
    pairs = np.take_along_axis(pairs, sizes[pairs].argsort(axis=1), axis=1)
    searched = np.unique(pairs[:, 1])
    rows, owners = _rows_of(bounds, searched)
    # The cell's number, as a fourth coordinate, confines each search to one cell.
    tree = KDTree(np.unique(np.column_stack([2.0 * searched[owners], points[rows]]), axis=0))
    while len(pairs):
        count = max(int(np.searchsorted(sizes[pairs[:, 0]].cumsum(), _POINTS_PER_SEARCH)), 1)
        rows, owners = _rows_of(bounds, pairs[:count, 0])
        distances, _ = tree.query(np.column_stack([2.0 * pairs[owners, 1], points[rows]]), distance_upper_bound=1)
        components = _join(components, pairs[np.unique(owners[distances < 1])])
        pairs = pairs[count:]
        pairs = pairs[components[pairs[:, 0]] != components[pairs[:, 1]]]
    return components


def _rows_of(bounds: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points of these cells, and for each its cell's place in `cells`."""
    sizes = bounds[cells + 1] - bounds[cells]
    owners = np.repeat(np.arange(len(cells)), sizes)
    return np.arange(sizes.sum()) + (bounds[cells + 1] - sizes.cumsum())[owners], owners
