"""Point clouds in the files that scanners and their software write."""

import io
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pimm.datasets.builder import DATASETS
from pimm.tasks.points.data.arrays import mapped_labels
from pimm.tasks.points.data.defaults import DefaultDataset
from pimm.tasks.points.data.fields import Fields, read_fields
from pimm.tasks.points.data.folders import file_key, find_split
from pimm.tasks.points.data.formats import FORMATS, open_cloud
from pimm.tasks.points.data.tiles import TiledScan
from pimm.tasks.points.transforms.points import POINT_KEYS, Sample
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, Span, as_path, is_url
from pimm.utils.fs.cache import cache_dir, write_atomically

logger = logging.getLogger("pimm")


def list_files(data_root: str, split: str) -> list[AnyPath]:
    """The cloud files in the folder `<data_root>/<split>`, or that one file."""
    root = as_path(data_root)
    path = root if split == "." and root.is_file() else find_split(data_root, split)
    if path.is_file():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in FORMATS and file.name[0] != ".")
    if not files:
        raise ConfigError(f"split={split!r} is empty: no file in {path} ends in {', '.join(FORMATS)}.")
    return files


class _Item(NamedTuple):
    file: AnyPath
    tile: int | None

    def __str__(self) -> str:
        return str(self.file) if self.tile is None else f"{self.file}, tile {self.tile}"


@DATASETS.register_module()
class PointCloudFiles(DefaultDataset):
    """The PLY, LAS, LAZ, NPZ and HDF5 files in `<data_root>/<split>/`. A split may also name one file.

    `fields` maps our keys to the file's, as in `dict(segment="label")`. `label_map` maps label codes to classes, or to
    -1 to ignore them. With `tile_points` or `tile_size`, a sample is a tile with at most that many points, or that
    long a side. The other arguments are `DefaultDataset`'s.
    """

    def __init__(
        self,
        data_root: str,
        split: str | Sequence[str] = "train",
        fields: Fields | None = None,
        label_map: Mapping[int, int] | None = None,
        tile_points: int | None = None,
        tile_size: float | None = None,
        **kwargs: Any,
    ) -> None:
        for name, value in (("tile_points", tile_points), ("tile_size", tile_size)):
            if value is not None and value <= 0:
                raise ConfigError(f"{name}={value} must be above 0, or None.")
        if not isinstance(fields or {}, Mapping) or not isinstance(label_map or {}, Mapping):
            raise ConfigError("fields and label_map must be dicts, such as dict(segment='label') and {2: 0, 6: 1}.")
        self.fields = dict(fields or {})
        self.label_map = {int(code): int(label) for code, label in (label_map or {}).items()}
        self.tile_points, self.tile_size = tile_points, tile_size
        self._scans: dict[AnyPath, TiledScan] = {}
        super().__init__(split, data_root, **kwargs)

    def get_data_list(self) -> list[_Item]:
        files = [file for split in self.splits for file in list_files(self.data_root, split)]
        stems = Counter(file.stem for file in set(files))
        self._names = {
            file: file.stem if stems[file.stem] == 1 else f"{file.parent.name}-{file.name}" for file in files
        }
        if self.tile_points is None and self.tile_size is None:
            return [_Item(file, None) for file in files]
        for file in files:
            key = file_key(file, self.fields, self.tile_points, self.tile_size, self.test_mode)
            load = partial(self._read_for_tiles, file)
            self._scans[file] = TiledScan(cache_dir("tiles-v1", key), load, self.tile_points, self.tile_size)
        return [_Item(file, tile) for file in files for tile in range(len(self._scans[file]))]

    def _read(self, file: AnyPath) -> dict[str, np.ndarray]:
        return read_fields(open_cloud(file), self.fields, ("coord",) if self.test_mode else ("coord", "segment"))

    def _read_for_tiles(self, file: AnyPath) -> dict[str, np.ndarray]:
        cloud = self._read(file)
        logger.info(f"Cutting {file} ({len(cloud['coord']):,} points) into tiles, which {cache_dir('tiles-v1')} keeps.")
        return cloud

    def get_data_name(self, idx: int) -> str:
        file, tile = self.data_list[idx % len(self.data_list)]
        return self._names[file] if tile is None else f"{self._names[file]}-tile{tile}"

    def get_split_name(self, idx: int) -> str:
        return self.data_list[idx % len(self.data_list)].file.parent.name

    def remote_spans(self, idx: int) -> list[Span]:
        file, tile = self.data_list[idx % len(self.data_list)]
        return [Span(str(file))] if tile is None and is_url(file) else []

    def read_cloud(self, entry: _Item) -> Sample:
        cloud: Sample = self._read(entry.file) if entry.tile is None else self._scans[entry.file].read(entry.tile)
        if self.label_map and "segment" in cloud:
            cloud["segment"] = mapped_labels(cloud["segment"], self.label_map, self.ignore_index, str(entry))
        return cloud | {"index_valid_keys": list(dict.fromkeys([*POINT_KEYS, *cloud]))}

    def finish_results(self, folder: Path, counts: np.ndarray | None) -> None:
        """Join the tiles' predictions into one array for each scan."""
        for file, scan in self._scans.items():
            parts = [folder / f"{self._names[file]}-tile{tile}_pred.npy" for tile in range(len(scan))]
            if all(part.exists() for part in parts):  # `pimm check` tests only the first tile.
                classes, joined = np.concatenate([np.load(part) for part in parts]), io.BytesIO()
                if len(classes) == scan.bounds[-1]:
                    np.save(joined, scan.in_file_order(classes))
                    write_atomically(folder / f"{self._names[file]}_pred.npy", joined.getvalue())
                    for part in parts:
                        part.unlink()
