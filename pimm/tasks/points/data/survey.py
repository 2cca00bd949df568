"""Looks through a folder of scans, so that a config can fit itself to them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pimm.tasks.points.data.fields import Fields, read_fields
from pimm.tasks.points.data.files import list_files
from pimm.tasks.points.data.formats import open_cloud
from pimm.tasks.points.data.tiles import cut_tiles


class Survey(NamedTuple):
    #: The label codes that occur, in ascending order.
    codes: list[int]
    #: The features that vary in every file, with their numbers of columns.
    features: dict[str, int]
    #: The usual distance from a point to its nearest neighbour.
    spacing: float


def survey(data_root: str, splits: Sequence[str], fields: Fields | None = None) -> Survey:
    """Reads every labelled cloud file of these splits."""
    codes: set[int] = set()
    features: list[dict[str, int]] = []
    spacings = []
    for file in (file for split in splits for file in list_files(data_root, split)):
        cloud = read_fields(open_cloud(file), fields or {}, ("coord", "segment"))
        codes.update(np.unique(cloud["segment"]).tolist())
        # A LAS file has the fields of its point format, whether or not the scanner filled them.
        keys = [key for key in ("coord", "color", "normal", "strength") if key in cloud and np.ptp(cloud[key])]
        features.append({key: cloud[key].shape[1] for key in keys})
        spacings.append(_spacing(cloud["coord"]))
    shared = {key: width for key, width in features[0].items() if all(key in own for own in features)}
    return Survey(sorted(codes), shared, float(np.median(spacings)))


def _spacing(coord: np.ndarray) -> float:
    """Measured in five tiles across the cloud."""
    from scipy.spatial import KDTree

    tiles = cut_tiles(coord, max(len(coord) // 1000, 20_000), None)
    samples = [np.unique(coord[rows], axis=0) for rows in tiles[:: -(-len(tiles) // 5)]]
    return float(np.median(np.concatenate([KDTree(points).query(points, k=[2])[0] for points in samples])))
