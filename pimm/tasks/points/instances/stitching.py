"""Gives an object one id, although several windows of the scan have each found a part of it."""

import numpy as np

from pimm.tasks.points.overlap import Window

#: Near its rim a window sees slivers of objects, and may lump them with their neighbours.
_LEAST_TRUSTED_WEIGHT = 0.3


class Stitcher:
    """Two windows' objects are the same if, away from both windows' rims, they share most of their points.

    A point belongs to the object that the window with the greatest weight there has put it in.
    """

    def __init__(self, size: int) -> None:
        self._objects = np.full(size, -1, dtype=np.int32)
        self._weights = np.zeros(size, dtype=np.float16)
        self._count = 0
        self._links = [np.empty((0, 2), dtype=np.int64)]

    def add(self, window: Window, objects: np.ndarray) -> None:
        """`objects` numbers the window's points from 0, with -1 for none."""
        objects = np.where(objects < 0, -1, objects + self._count)
        self._count = max(self._count, int(objects.max()) + 1)
        weights = self._weights[window.rows]
        earlier = self._objects[window.rows]
        is_trusted = np.minimum(weights, window.weights) > _LEAST_TRUSTED_WEIGHT
        is_shared = is_trusted & (earlier >= 0) & (objects >= 0)
        self._links.append(_same_objects(earlier[is_shared], objects[is_shared]))

        is_better = window.weights > weights
        self._objects[window.rows[is_better]] = objects[is_better]
        self._weights[window.rows[is_better]] = window.weights[is_better]

    def ids(self) -> np.ndarray:
        """int32 (size,): from 1 without gaps, and 0 for none."""
        from scipy import sparse

        first, second = np.concatenate(self._links).T
        links = sparse.coo_matrix((np.ones(len(first), dtype=bool), (first, second)), shape=(self._count,) * 2)
        _, components = sparse.csgraph.connected_components(links, directed=False)
        used = np.unique(components[np.unique(self._objects[self._objects >= 0])])
        ids = np.append(np.searchsorted(used, components) + 1, 0).astype(np.int32)
        return ids[self._objects]


def _same_objects(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """The pairs (M, 2) in which the later object holds most of the earlier one's points.

    The reverse is not demanded, since several earlier windows may each have found a part of the later one.
    """
    pairs, shared = np.unique(np.column_stack([earlier, later]), axis=0, return_counts=True)
    _, earlier_of_pair = np.unique(pairs[:, 0], return_inverse=True)
    return pairs[2 * shared > np.bincount(earlier_of_pair, shared)[earlier_of_pair]]
