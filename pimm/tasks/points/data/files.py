"""Point clouds in the files that scanners and their software write."""

import io
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from pimm.config import Config
from pimm.datasets.builder import DATASETS
from pimm.tasks.points.data.arrays import Cloud, mapped_labels
from pimm.tasks.points.data.defaults import DefaultDataset
from pimm.tasks.points.data.fields import Fields
from pimm.tasks.points.data.folders import file_key
from pimm.tasks.points.data.formats import open_cloud
from pimm.tasks.points.data.listing import list_split
from pimm.tasks.points.data.pipeline import collected_keys, feature_keys, grid_size_of, may_change_labels
from pimm.tasks.points.data.record import SCANS, TRAINING, Record, describe_feature, intensity_scaling
from pimm.tasks.points.data.scan import Scan, ScanReader
from pimm.tasks.points.data.summary import Summary, record_of, require_key, summarize_files
from pimm.tasks.points.data.tiles import Box, TileCache, cut_tiles, is_inside
from pimm.tasks.points.transforms.points import POINT_KEYS, Sample
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import AnyPath, Span, is_url, write_atomically
from pimm.utils.fs.cache import cache_dir
from pimm.utils.progress import track
from pimm.utils.records import remember

logger = logging.getLogger("pimm")

_MOST_NOTES = 10


class _Item(NamedTuple):
    #: The file's path from `data_root`.
    name: str
    tile: int | None


@DATASETS.register_module()
class PointCloudFiles(DefaultDataset):
    """The LAS, LAZ, PLY, PCD, E57, NPZ, HDF5 and text files in `<data_root>/<split>/` and its subfolders.

    Withheld points and points without coordinates are left out, and with tiles so are stray points. So are empty
    files and, outside `test_mode`, files without labels. The log counts them.

    Args:
        split: A folder or a file in `data_root`, or several. "." is `data_root` itself, which may be a file.
        fields: Maps our keys to the file's: one field, several, or None to read none, as in `dict(segment="label")`.
            "data[3:6]" names columns of a table. A further key becomes one more array per point.
            With `segment=None` and an `instance`, the labels are 1 where the id is above 0, and 0 elsewhere.
        label_map: Maps each label code to a class, or to -1 to ignore it. A code that it lacks stops the run.
        tile_points: A sample is a tile with at most this many points.
        tile_size: A sample is a tile with sides of at most this length in x and y.
        unit: The files' unit, where they state none or a wrong one: "m", "cm", "mm", "ft", "us-ft" or "degree".
        record: The features' scales and the unit, from `survey`. By default the run takes them from its training files.
        inside: Rectangles (low x, low y, high x, high y) by file. Only the points in them are read.
        outside: Rectangles by file, whose points are left out.
        ignored_ids: The instance ids that mean none, besides -1.
    """

    def __init__(
        self,
        data_root: str,
        split: str | Sequence[str] = "train",
        fields: Fields | None = None,
        label_map: Mapping[int, int] | None = None,
        tile_points: int | None = None,
        tile_size: float | None = None,
        unit: str | None = None,
        record: Mapping[str, Any] | None = None,
        inside: Mapping[str, Sequence[Box]] | None = None,
        outside: Mapping[str, Sequence[Box]] | None = None,
        ignored_ids: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        for name, value in (("tile_points", tile_points), ("tile_size", tile_size)):
            if value is not None and value <= 0:
                raise ConfigError(f"{name}={value} must be above 0, or None.")
        if not isinstance(fields or {}, Mapping) or not isinstance(label_map or {}, Mapping):
            raise ConfigError("fields and label_map must be dicts, such as dict(segment='label') and {2: 0, 6: 1}.")
        self.fields = dict(fields or {})
        self.label_map = checked_label_map(label_map)
        self.tile_points = tile_points
        self.tile_size = tile_size
        self.unit = unit
        self.inside = inside
        self.outside = outside or {}
        self.ignored_ids = list(ignored_ids)
        self._given_record = None if record is None else Record.from_dict(record)
        self._is_tiled = any(setting is not None for setting in (tile_points, tile_size, inside, outside))
        self._tiles: dict[str, TileCache] = {}
        super().__init__(split, data_root, **kwargs)

    def get_data_list(self) -> list[_Item]:
        if self.inside == {}:
            raise ConfigError(
                "No scans were held out, and a score on the training scans would mislead. "
                "Put labelled scans in test/, or train with holdout above 0."
            )
        self._files = self._list_files()
        self._summaries = self._usable(summarize_files(self._files, self.fields, self.unit, self._drops_strays()))
        self._names = _sample_names(list(self._summaries))
        self._check_codes()
        self._reader = ScanReader(self.fields, self.unit, self._run_record(), self._drops_strays())
        self._report_conversions()
        if not self._is_tiled:
            return [_Item(name, None) for name in self._summaries]
        for name in track(self._summaries, len(self._summaries), "Cutting the scans into tiles"):
            self._tiles[name] = self._cached_tiles(name)
        return [_Item(name, tile) for name, tiles in self._tiles.items() for tile in range(len(tiles))]

    def _drops_strays(self) -> bool:
        return self._is_tiled or self._given_record is not None

    def _list_files(self) -> dict[str, AnyPath]:
        files: dict[str, AnyPath] = {}
        for split in self.splits:
            listing = list_split(self.data_root, split)
            files |= listing.clouds
            if listing.others and self.inside is None:
                logger.info(f"{self.data_root}: {listing.describe_others()}")
        if missing := [name for name in (*(self.inside or ()), *self.outside) if name not in files]:
            raise ConfigError(f"inside or outside names {some(missing)}, which {self.data_root} does not hold.")
        return files if self.inside is None else {name: files[name] for name in self.inside}

    def _usable(self, summaries: dict[str, Summary]) -> dict[str, Summary]:
        reasons = {name: "has no points" for name, summary in summaries.items() if summary.size == 0}
        if self.needs_labels:
            require_key("segment", self._files, summaries, self.fields)
            reasons |= {name: "has no labels" for name, summary in summaries.items() if summary.codes is None}
        if reasons:
            listed = some([f"{name} {reason}" for name, reason in reasons.items()], _MOST_NOTES)
            logger.warning(f"{len(reasons)} of the {len(summaries)} files in {self.data_root} left out: {listed}.")
        return {name: summary for name, summary in summaries.items() if name not in reasons}

    def _check_codes(self) -> None:
        for name, summary in self._summaries.items():
            if self.label_map and (unknown := [code for code in summary.codes or () if code not in self.label_map]):
                raise ConfigError(
                    f"{self._files[name]} has the label codes {unknown[:10]}, which label_map lacks. "
                    "Give each code a class there, or -1 to ignore it. In a starter, add it to ignored_codes."
                )

    def _run_record(self) -> Record:
        """The record of the run, which is that of its training files: the first dataset that it builds."""
        record = self._given_record or record_of(list(self._summaries.values()))
        remembered = Record.from_dict(remember(SCANS, record.to_dict))
        if self._given_record not in (None, remembered):
            raise ConfigError(
                "The config has surveyed other scans than the run was trained on, so its classes and scales are not "
                "the model's. Pass weight=<the run's folder>, which takes them from the run."
            )
        keys = collected_keys(self.all_transforms())
        return remembered if keys is None else remembered.restricted_to(keys)

    def _report_conversions(self) -> None:
        """Log what is left out of each file or changed in it, and refuse a file that lacks a feature."""
        record = self._reader.record
        assert record is not None
        lines = []
        for name, summary in self._summaries.items():
            notes = list(summary.notes)
            for key in record.features.keys() - summary.features.keys():
                if key not in record.optional:
                    self._read(name)  # Raises, unless the file is too small to tell.
                notes.append(f"no {describe_feature(key)}, read as zeros")
            ranges = [source.get("strength") for source in (summary.ranges, record.ranges)]
            if "strength" in record.features and ranges[0] and ranges[1] and intensity_scaling(ranges[0], ranges[1]):
                notes.append("intensity brought to the run's scale")
            if notes:
                lines.append(f"{name}: {'; '.join(notes)}")
        for line in lines[:_MOST_NOTES]:
            logger.info(line)
        if len(lines) > _MOST_NOTES:
            logger.info(f"{len(lines) - _MOST_NOTES} more files in {self.data_root} have notes of that kind.")

    def _read(self, name: str) -> Scan:
        return self._reader.read(open_cloud(self._files[name]))

    def _cached_tiles(self, name: str) -> TileCache:
        inside = None if self.inside is None else [list(box) for box in self.inside[name]]
        outside = [list(box) for box in self.outside.get(name, ())]

        def cut() -> tuple[Cloud, list[np.ndarray]]:
            scan = self._read(name)
            coord = scan.cloud["coord"]
            parts = _parts(coord, scan.rows, inside, outside)
            return scan.cloud, [
                tile for rows in parts for tile in cut_tiles(coord, self.tile_points, self.tile_size, rows)
            ]

        key = file_key(self._files[name], self._reader, self.tile_points, self.tile_size, inside, outside)
        return TileCache(cache_dir("tiles-v2", key), cut)

    def bind_run(self, cfg: Config, model: nn.Module | None) -> None:
        """Check every label against the classes, and note the settings that fine-tuning takes over."""
        super().bind_run(cfg, model)
        if not may_change_labels(self.all_transforms()):
            for name, summary in self._summaries.items():
                classes = self._classes(np.array(summary.codes or [], dtype=np.int32), name)
                if problem := self.label_problem(classes):
                    raise ConfigError(f"{self._files[name]} {problem} Map its codes to classes with label_map.")
        settings = remember(TRAINING, lambda: self._training_settings(cfg))
        if self._given_record is not None:
            self._check_same_classes(dict(settings["label_map"]))

    def _check_same_classes(self, trained: Mapping[int, int]) -> None:
        for code, label in self.label_map.items():
            if label >= 0 and trained.get(code, -1) not in (-1, label):
                raise ConfigError(
                    f"label_map makes the code {code} class {label}, and the run has learnt it as class "
                    f"{trained[code]}. Pass weight=<the run's folder>, which takes the classes from the run."
                )

    def _training_settings(self, cfg: Config) -> dict[str, Any]:
        backbone = (cfg.model or {}).get("backbone")
        is_ours = isinstance(backbone, Mapping) and backbone.get("type") in ("PT-v3m1", "PT-v3m2")
        return {
            "backbone": dict(backbone or {}) if is_ours else None,
            "label_map": list(self.label_map.items()),
            "names": cfg.data.get("names"),
            "features": feature_keys(self.all_transforms()),
            "grid_size": grid_size_of(self.all_transforms()),
            "held_out": (cfg.data.get("val") or {}).get("inside"),
        }

    def _classes(self, codes: np.ndarray, name: str) -> np.ndarray:
        if self.label_map:
            return mapped_labels(codes, self.label_map, self.ignore_index, str(self._files[name]))
        return np.where(codes == -1, np.int32(self.ignore_index), codes)

    def read_cloud(self, entry: _Item) -> Sample:
        cloud: Sample
        if entry.tile is None:
            scan = self._read(entry.name)
            cloud = {key: values.take(scan.rows, axis=0) for key, values in scan.cloud.items()}
        else:
            cloud = self._tiles[entry.name].read(entry.tile)
        if "segment" in cloud:
            cloud["segment"] = self._classes(cloud["segment"], entry.name)
        if "instance" in cloud:
            cloud["instance"][np.isin(cloud["instance"], self.ignored_ids)] = -1
        return cloud | {"index_valid_keys": list(dict.fromkeys([*POINT_KEYS, *cloud]))}

    def _item(self, idx: int) -> _Item:
        return self.data_list[idx % len(self.data_list)]

    def get_data_name(self, idx: int) -> str:
        name, tile = self._item(idx)
        return self._names[name] if tile is None else f"{self._names[name]}-tile{tile}"

    def get_scan_name(self, idx: int) -> str:
        return self._names[self._item(idx).name]

    def get_split_name(self, idx: int) -> str:
        return self._files[self._item(idx).name].parent.name

    def sample_id(self, idx: int) -> str:
        name, tile = self._item(idx)
        if tile is None:
            return str(self._files[name])
        return f"{self._files[name]}, {'tile' if self.inside is None else 'held-out tile'} {tile}"

    def source_files(self) -> list[str]:
        return [str(self._files[name]) for name in self._summaries]

    def remote_spans(self, idx: int) -> list[Span]:
        name, tile = self._item(idx)
        return [Span(str(self._files[name]))] if tile is None and is_url(self._files[name]) else []

    def finish_results(self, folder: Path, counts: np.ndarray | None) -> None:
        """Make one array of predictions for each scan, in the file's order. A point that was not tested gets -1."""
        for name, summary in self._summaries.items():
            joined = folder / f"{self._names[name]}_pred.npy"
            if name in self._tiles:
                self._join_tiles(name, joined)
            elif summary.notes and joined.exists():
                scan = self._read(name)
                _save_in_file_order(joined, np.load(joined), scan.rows, len(scan.cloud["coord"]))

    def _join_tiles(self, name: str, joined: Path) -> None:
        tiles = self._tiles[name]
        parts = [joined.with_name(f"{self._names[name]}-tile{tile}_pred.npy") for tile in range(len(tiles))]
        if not parts or not all(part.exists() for part in parts):  # `pimm check` tests only the first tile.
            return
        classes = np.concatenate([np.load(part) for part in parts])
        if _save_in_file_order(joined, classes, tiles.rows(), tiles.file_size):
            for part in parts:
                part.unlink()


def checked_label_map(label_map: Mapping[int, int] | None) -> dict[int, int]:
    """With whole numbers, and with -1, the mark of a point without a label, always ignored."""
    if not label_map:
        return {}
    return {int(code): int(label) for code, label in label_map.items()} | {-1: -1}


def _parts(
    coord: np.ndarray, rows: np.ndarray, inside: Sequence[Box] | None, outside: Sequence[Box]
) -> list[np.ndarray]:
    """Of `rows`, those in each box of `inside`, or all of them, less those in a box of `outside`."""
    is_left = np.zeros(len(coord), dtype=bool)
    is_left[rows] = True
    for box in outside:
        is_left &= ~is_inside(coord, box)
    if inside is None:
        return [np.flatnonzero(is_left)]
    parts = []
    for box in inside:
        parts.append(np.flatnonzero(is_left & is_inside(coord, box)))
        is_left[parts[-1]] = False
    return parts


def _save_in_file_order(path: Path, classes: np.ndarray, rows: np.ndarray, size: int) -> bool:
    """Returns False, and writes nothing, if the transforms have dropped points."""
    if len(classes) != len(rows):
        return False
    ordered = np.full(size, -1, classes.dtype)
    ordered[rows] = classes
    content = io.BytesIO()
    np.save(content, ordered)
    write_atomically(path, content.getvalue())
    return True


def _sample_names(paths: Sequence[str]) -> dict[str, str]:
    """Each file's stem or, where two files share that, its whole path with hyphens."""
    stems = Counter(PurePosixPath(path).stem for path in paths)
    return {
        path: PurePosixPath(path).stem if stems[PurePosixPath(path).stem] == 1 else path.replace("/", "-")
        for path in paths
    }
