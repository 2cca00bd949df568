"""Cuts a large scan into tiles, and keeps them in the cache folder, where each can be read on its own."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from pimm.utils.fs.cache import written_once

Cloud = Mapping[str, np.ndarray]


def cut_tiles(coord: np.ndarray, tile_points: int | None, tile_size: float | None) -> list[np.ndarray]:
    """The rows of each tile. The cloud is cut across its longer side, x or y, until every part is small enough."""
    axes = np.ascontiguousarray(coord[:, :2].T)
    tiles, waiting = [], [np.arange(len(coord))]
    while waiting:
        rows = waiting.pop()
        x, y = axes[0].take(rows), axes[1].take(rows)
        along = x if np.ptp(x) >= np.ptp(y) else y
        if tile_size is not None and np.ptp(along) > tile_size:
            is_low = along - along.min() <= np.ptp(along) / 2
            waiting += [rows[~is_low], rows[is_low]]
        elif tile_points is not None and len(rows) > tile_points:
            # The cut leaves a whole number of tiles on each side, so that all come out about equally full.
            count = -(-len(rows) // tile_points)
            low = len(rows) * (count // 2) // count
            limit = np.partition(along, low)[low]
            is_low = along < limit
            is_low[np.flatnonzero(along == limit)[: low - np.count_nonzero(is_low)]] = True
            waiting += [rows[~is_low], rows[is_low]]
        else:
            tiles.append(rows)
    return tiles


class TiledScan:
    """A scan's arrays in the order of its tiles, as `.npy` files in `folder`. `load` is called if they are missing."""

    def __init__(
        self, folder: Path, load: Callable[[], Cloud], tile_points: int | None, tile_size: float | None
    ) -> None:
        def write(scratch: Path) -> None:
            cloud = load()
            tiles = cut_tiles(cloud["coord"], tile_points, tile_size)
            rows = np.concatenate(tiles)
            scratch.mkdir()
            np.save(scratch / "rows.npy", rows)
            for number, values in enumerate(cloud.values()):
                np.save(scratch / f"{number}.npy", values.take(rows, axis=0))
            index = {"keys": list(cloud), "bounds": np.cumsum([0, *map(len, tiles)]).tolist()}
            (scratch / "index.json").write_text(json.dumps(index))

        self.folder = written_once(folder, write)
        index = json.loads((folder / "index.json").read_text())
        self.keys, self.bounds = index["keys"], index["bounds"]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def read(self, tile: int) -> dict[str, np.ndarray]:
        part = slice(*self.bounds[tile : tile + 2])
        arrays = {key: np.load(self.folder / f"{number}.npy", mmap_mode="r") for number, key in enumerate(self.keys)}
        return {key: np.array(values[part]) for key, values in arrays.items()}

    def in_file_order(self, values: np.ndarray) -> np.ndarray:
        """One value per point, from the order of the tiles to the file's."""
        ordered = np.empty_like(values)
        ordered[np.load(self.folder / "rows.npy")] = values
        return ordered
