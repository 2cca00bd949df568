"""Cuts a scan into tiles in x and y, and keeps them in the cache folder, where each can be read alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pimm.tasks.points.data.arrays import Cloud
from pimm.tasks.points.data.folders import cached_folder

#: The lowest x and y, and then the highest.
Box = Sequence[float]


def cut_tiles(
    coord: np.ndarray, tile_points: int | None, tile_size: float | None, rows: np.ndarray | None = None
) -> list[np.ndarray]:
    """The rows of each tile. The cloud, or its `rows`, is cut across the longer side until all parts fit."""
    if rows is None:
        rows = np.arange(len(coord))
    tiles = []
    waiting = [rows] if len(rows) else []
    while waiting:
        rows = waiting.pop()
        along = _longer_axis(coord, rows)
        if tile_size is not None and np.ptp(along) > tile_size:
            is_low = along - along.min() <= np.ptp(along) / 2
        elif tile_points is not None and len(rows) > tile_points:
            # The cut leaves a whole number of tiles on each side, so that all come out about equally full.
            count = -(-len(rows) // tile_points)
            is_low = _lowest(along, len(rows) * (count // 2) // count)
        else:
            tiles.append(rows)
            continue
        waiting += [rows[~is_low], rows[is_low]]
    return tiles


def halve(coord: np.ndarray, rows: np.ndarray, times: int) -> list[np.ndarray]:
    """2**`times` parts with equally many points. Each aligned run of 2, 4, 8... parts is a rectangle too."""
    if times == 0:
        return [rows]
    is_low = _lowest(_longer_axis(coord, rows), len(rows) // 2)
    return halve(coord, rows[is_low], times - 1) + halve(coord, rows[~is_low], times - 1)


def bounding_box(coord: np.ndarray, rows: np.ndarray) -> list[float]:
    x = coord[:, 0][rows]
    y = coord[:, 1][rows]
    return [float(x.min()), float(y.min()), float(x.max()), float(y.max())]


def is_inside(coord: np.ndarray, box: Box) -> np.ndarray:
    low_x, low_y, high_x, high_y = np.asarray(box, dtype=np.float64)
    x = coord[:, 0]
    y = coord[:, 1]
    return (low_x <= x) & (x <= high_x) & (low_y <= y) & (y <= high_y)


def _longer_axis(coord: np.ndarray, rows: np.ndarray) -> np.ndarray:
    x = coord[:, 0][rows]
    y = coord[:, 1][rows]
    return x if np.ptp(x) >= np.ptp(y) else y


def _lowest(values: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` lowest values. Ties go to the earlier row."""
    limit = np.partition(values, count)[count]
    is_low = values < limit
    is_low[np.flatnonzero(values == limit)[: count - np.count_nonzero(is_low)]] = True
    return is_low


class TileCache:
    """A scan's arrays in the order of its tiles, as `.npy` files in `folder`.

    `cut` returns the scan and its tiles' rows. It is called if the folder is missing or damaged.
    """

    def __init__(self, folder: Path, cut: Callable[[], tuple[Cloud, list[np.ndarray]]]) -> None:
        self.folder = cached_folder(folder, lambda scratch: _write_tiles(scratch, *cut()))
        index = json.loads((folder / "index.json").read_bytes())
        self.keys: list[str] = index["keys"]
        self.bounds: list[int] = index["bounds"]
        #: The number of points in the file, which may be more than the tiles hold.
        self.file_size: int = index["file_size"]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def read(self, tile: int) -> Cloud:
        rows = slice(self.bounds[tile], self.bounds[tile + 1])
        return {
            key: np.array(np.load(self.folder / f"{number}.npy", mmap_mode="r")[rows])
            for number, key in enumerate(self.keys)
        }

    def rows(self) -> np.ndarray:
        """Where the tiles' points lie in the file."""
        return np.load(self.folder / "rows.npy")


def _write_tiles(folder: Path, cloud: Mapping[str, np.ndarray], tiles: list[np.ndarray]) -> None:
    rows = np.concatenate([np.empty(0, np.int64), *tiles])
    folder.mkdir()
    np.save(folder / "rows.npy", rows)
    for number, values in enumerate(cloud.values()):
        np.save(folder / f"{number}.npy", values.take(rows, axis=0))
    index = {
        "keys": list(cloud),
        "bounds": np.cumsum([0, *map(len, tiles)]).tolist(),
        "file_size": len(cloud["coord"]),
    }
    (folder / "index.json").write_text(json.dumps(index))
