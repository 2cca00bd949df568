"""Runs a model over overlapping windows of a scan, and blends their scores so that no seam shows.

A window is a tile and a margin around it. Its weight falls linearly from 1, one margin inside the tile, to 0 at its
rim. Scores are held only for the tiles that some window has yet to reach, so their memory follows the width of the
scan, and not its area.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pimm.tasks.points.data.tiles import bounding_box

#: The margin, as a share of a tile's mean side.
OVERLAP = 0.1
#: Objects need more, so that some window sees each of them whole.
OBJECT_OVERLAP = 0.25
_LEAST_WEIGHT = 1e-3


class Window(NamedTuple):
    #: The window's rows of the scan, in ascending order, and their weights.
    rows: np.ndarray
    weights: np.ndarray
    #: For each of the rows, its tile and its place in that tile.
    tiles: np.ndarray
    places: np.ndarray


class Windows:
    """One window for each of the `tiles`, which are rows of `coord`."""

    def __init__(self, coord: np.ndarray, tiles: Sequence[np.ndarray], overlap: float = OVERLAP) -> None:
        self.coord = coord
        self.tiles = tiles
        self._boxes = np.array([bounding_box(coord, rows) for rows in tiles]).reshape(-1, 4)
        self._margins = overlap * (self._boxes[:, 2:] - self._boxes[:, :2]).mean(axis=1)
        self._most_margin_points = int(10 * overlap * max(map(len, tiles), default=0))

    def __len__(self) -> int:
        return len(self.tiles)

    def reached_tiles(self, number: int) -> np.ndarray:
        """The tiles that may have points in this window."""
        margin = self._margins[number]
        if margin == 0:
            return np.array([number])
        box = self._boxes[number]
        is_near = (self._boxes[:, :2] <= box[2:] + margin) & (self._boxes[:, 2:] >= box[:2] - margin)
        return np.flatnonzero(is_near.all(axis=1))

    def __getitem__(self, number: int) -> Window:
        reached = self.reached_tiles(number)
        rows = np.concatenate([self.tiles[tile] for tile in reached])
        tiles = np.repeat(reached, [len(self.tiles[tile]) for tile in reached])
        places = np.concatenate([np.arange(len(self.tiles[tile])) for tile in reached])

        box = self._boxes[number]
        xy = self.coord[rows, :2]
        depth = np.minimum(xy - box[:2], box[2:] - xy).min(axis=1)  # Negative outside the tile.
        margin = self._margins[number]
        borrowed = np.flatnonzero((tiles != number) & (depth > -margin))
        # Beside a sparse tile, a full margin of a dense one might not fit in memory.
        borrowed = borrowed[np.argsort(-depth[borrowed], kind="stable")[: self._most_margin_points]]
        kept = np.concatenate([np.flatnonzero(tiles == number), borrowed])
        kept = kept[np.argsort(rows[kept])]
        weights = ((depth[kept] + margin) / (2 * margin or 1)).clip(_LEAST_WEIGHT, 1)
        return Window(rows[kept], weights.astype(np.float32), tiles[kept], places[kept])


class Blender:
    """Adds up the windows' scores, which must come in order."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self._last_window = np.zeros(len(windows), dtype=np.int64)
        for number in range(len(windows)):
            self._last_window[windows.reached_tiles(number)] = number
        self._sums: dict[int, np.ndarray] = {}

    def add(self, number: int, window: Window, scores: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Take a window's probabilities (N, C). Yields the rows and probabilities of each tile that is now whole."""
        weighted = scores * window.weights[:, None]
        for tile in np.unique(window.tiles).tolist():
            if tile not in self._sums:
                self._sums[tile] = np.zeros((len(self._windows.tiles[tile]), scores.shape[1]), np.float32)
            is_in_tile = window.tiles == tile
            self._sums[tile][window.places[is_in_tile]] += weighted[is_in_tile]
        for tile in np.flatnonzero(self._last_window == number).tolist():
            sums = self._sums.pop(tile)
            yield self._windows.tiles[tile], sums / sums.sum(axis=1, keepdims=True)
