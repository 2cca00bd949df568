"""What one pass over a cloud file finds out. It is kept in the cache folder until the file changes."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from pimm.tasks.points.data.arrays import FAR, LABELS
from pimm.tasks.points.data.fields import USUAL_KEYS, Fields, describe_missing
from pimm.tasks.points.data.folders import file_key
from pimm.tasks.points.data.formats import CloudFile, open_cloud
from pimm.tasks.points.data.record import Range, Record, is_blank, sampled, usual_range
from pimm.tasks.points.data.scan import Scan, ScanReader
from pimm.tasks.points.data.strays import point_spacing
from pimm.tasks.points.data.tiles import bounding_box, halve
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.fs.cache import cache_dir, write_atomically
from pimm.utils.progress import track

#: A voxel's side, in point spacings.
VOXEL_SPACINGS = 2.5
_MOST_HALVINGS = 6
_FEWEST_BLOCK_POINTS = 16
_MEASURED_INSTANCES = 50
_FIXED_SCALE = ("coord", "color", "normal")


@dataclass(frozen=True)
class Summary:
    """Lengths are in metres if the file states its unit, and otherwise as stored. Only usable points count."""

    size: int
    field_names: list[str]
    #: Our keys that the file has fields for.
    keys: list[str]
    #: The label codes that occur, or None for a file without labels.
    codes: list[int] | None
    has_asprs_codes: bool
    #: The features that were filled in, with their numbers of columns.
    features: dict[str, int]
    ranges: dict[str, Range]
    #: The metres in one unit of x and y, if the file says.
    unit: float | None
    spacing: float
    #: Whether the coordinates are a map's, so that another file may cover the same place.
    is_georeferenced: bool
    #: The rectangles that `halve` cuts the scan into, and how often each code occurs in each.
    boxes: list[list[float]]
    counts: list[list[int]]
    #: For each code, how many of its points have an instance id above 0.
    instance_counts: list[int]
    #: The median instance's width in x and y, and its count of voxels, both in voxels. None for a file without any.
    instance_size: list[float] | None
    #: The same for two copies of a scan, in whatever format.
    checksum: int
    notes: list[str]

    def in_unit(self, unit: float) -> "Summary":
        """With lengths in units of that many metres."""
        if self.unit is None:
            return self
        # As `converted` does, a file in nearly that unit is left as it is.
        metres = self.unit if np.isclose(self.unit, unit, rtol=1e-5) else unit
        return replace(self, spacing=self.spacing / metres, boxes=(np.array(self.boxes) / metres).tolist())

    def code_counts(self) -> dict[int, int]:
        return dict(zip(self.codes, np.sum(self.counts, axis=0).tolist(), strict=True)) if self.codes else {}


def summarize_file(path: AnyPath, fields: Fields, unit: str | None, drop_strays: bool) -> Summary:
    entry = cache_dir("scans-v1", f"{file_key(path, dict(fields), unit, drop_strays)}.json")
    try:
        return Summary(**json.loads(entry.read_bytes()))
    except (OSError, ValueError, TypeError):
        pass  # Not there yet, or damaged.
    file = open_cloud(path)
    reader = ScanReader(fields, unit, drop_strays=drop_strays, to_metres=True, allow_missing=True)
    summary = _summarize(file, reader.read(file))
    write_atomically(entry, json.dumps(asdict(summary)).encode())
    return summary


def summarize_files(
    files: Mapping[str, AnyPath], fields: Fields, unit: str | None, drop_strays: bool
) -> dict[str, Summary]:
    """By name. A feature that `fields` names must be in at least one of the files."""
    summaries = {
        name: summarize_file(path, fields, unit, drop_strays)
        for name, path in track(files.items(), len(files), "Looking through the scans")
    }
    for key, given in fields.items():
        if given is not None and key not in LABELS:
            require_key(key, files, summaries, fields)
    return summaries


def require_key(key: str, files: Mapping[str, AnyPath], summaries: Mapping[str, Summary], fields: Fields) -> None:
    """Raise `ConfigError` unless one of the files has a field for `key`."""
    if summaries and not any(key in summary.keys for summary in summaries.values()):
        name, summary = next(iter(summaries.items()))
        raise ConfigError(describe_missing(str(files[name]), summary.field_names, key, fields))


def record_of(summaries: Sequence[Summary]) -> Record:
    """The record of a run that trains on these files. Those that state no unit are taken to share the others'."""
    features = {"coord": 3}
    for summary in summaries:
        features |= {key: width for key, width in summary.features.items() if key not in features}
    features = dict(sorted(features.items(), key=lambda item: _rank(item[0])))
    optional = [key for key in features if any(key not in summary.features for summary in summaries)]

    ranges = {}
    for key in features.keys() - _FIXED_SCALE:
        sized = [(summary.ranges[key], summary.size) for summary in summaries if key in summary.ranges]
        ranges[key] = _common_range(key, [pair for pair in sized if len(pair[0][0]) == features[key]])
    # A further feature tells the model nothing if it is the same everywhere.
    constant = [key for key, (low, high) in ranges.items() if low == high]

    unit = _common_unit(summaries)
    spacings = [summary.in_unit(unit).spacing for summary in summaries if summary.spacing]
    return Record(
        features={key: width for key, width in features.items() if key not in constant},
        ranges={key: ranges[key] for key in features if key in ranges and key not in constant},
        optional=[key for key in optional if key not in constant],
        unit=unit,
        spacing=float(np.median(spacings)) if spacings else 0.0,
    )


def _common_unit(summaries: Sequence[Summary]) -> float:
    """The unit of most points. If no file states one, metres."""
    units = [summary.unit for summary in summaries if summary.unit is not None]
    sizes = [summary.size for summary in summaries if summary.unit is not None]
    return units[_weighted_median(units, sizes)] if units else 1.0


def _rank(key: str) -> int:
    return USUAL_KEYS.index(key) if key in USUAL_KEYS else len(USUAL_KEYS)


def _common_range(key: str, sized_ranges: list[tuple[Range, int]]) -> Range:
    """For intensity the typical file's, since files from other sensors are scaled to it. Otherwise all files'."""
    ends = np.array([ends for ends, _ in sized_ranges])  # (files, 2, columns)
    if key == "strength":
        spans = (ends[:, 1] - ends[:, 0]).sum(axis=1)
        return ends[_weighted_median(spans.tolist(), [size for _, size in sized_ranges])].tolist()
    return [ends[:, 0].min(axis=0).tolist(), ends[:, 1].max(axis=0).tolist()]


def _weighted_median(values: Sequence[float], weights: Sequence[int]) -> int:
    """Its place among `values`."""
    order = np.argsort(np.array(values), kind="stable")
    running = np.cumsum(np.array(weights)[order])
    return int(order[np.searchsorted(running, running[-1] / 2)])


def _summarize(file: CloudFile, scan: Scan) -> Summary:
    coord = scan.cloud["coord"]
    labels = scan.cloud.get("segment")
    codes = None if labels is None else np.unique(labels[scan.rows])
    blocks = []
    if len(scan.rows):
        halvings = int(np.clip(np.log2(len(scan.rows) / _FEWEST_BLOCK_POINTS), 0, _MOST_HALVINGS))
        blocks = halve(coord, scan.rows, halvings)
    boxes = [bounding_box(coord, rows) for rows in blocks]
    counts = [[len(rows)] for rows in blocks]
    if labels is not None and codes is not None:
        counts = [np.bincount(np.searchsorted(codes, labels[rows]), minlength=len(codes)).tolist() for rows in blocks]

    spacing = point_spacing(coord, scan.rows) if scan.spacing is None else scan.spacing
    features = {key: sampled(scan.cloud[key], scan.rows) for key in scan.cloud if _is_feature(scan, key)}
    places = np.round(features.get("coord", np.empty(0)), 2) + 0.0
    return Summary(
        size=len(scan.rows),
        field_names=list(file.names),
        keys=list(scan.parts),
        codes=None if codes is None else codes.tolist(),
        has_asprs_codes=labels is not None and file.has_asprs_codes(scan.parts["segment"][0]),
        features={key: sample.shape[1] for key, sample in features.items()},
        ranges={key: usual_range(key, sample) for key, sample in features.items() if key not in _FIXED_SCALE},
        unit=None if scan.frame is None else scan.frame.horizontal,
        spacing=spacing,
        is_georeferenced=bool(np.abs(boxes).max(initial=0) > 16 * FAR),
        boxes=boxes,
        counts=counts,
        instance_counts=_instance_counts(scan, codes),
        instance_size=_instance_size(scan, spacing),
        checksum=zlib.crc32(places.tobytes()),
        notes=scan.notes,
    )


def _instance_rows(scan: Scan) -> np.ndarray:
    if "instance" not in scan.cloud:
        return scan.rows[:0]
    return scan.rows[scan.cloud["instance"][scan.rows] > 0]


def _instance_counts(scan: Scan, codes: np.ndarray | None) -> list[int]:
    if codes is None:
        return []
    places = np.searchsorted(codes, scan.cloud["segment"][_instance_rows(scan)])
    return np.bincount(places, minlength=len(codes)).tolist()


def _instance_size(scan: Scan, spacing: float) -> list[float] | None:
    rows = _instance_rows(scan)
    if len(rows) == 0 or spacing == 0:
        return None
    ids = scan.cloud["instance"][rows]
    distinct = np.unique(ids)
    sizes = []
    for number in distinct[:: len(distinct) // _MEASURED_INSTANCES + 1]:
        voxels = np.unique(scan.cloud["coord"][rows[ids == number]] // (VOXEL_SPACINGS * spacing), axis=0)
        sizes.append((np.ptp(voxels[:, :2], axis=0).mean() + 1, len(voxels)))
    return np.median(sizes, axis=0).tolist()


def _is_feature(scan: Scan, key: str) -> bool:
    values = scan.cloud[key]
    if key in LABELS or values.dtype.kind not in "biuf" or len(scan.rows) == 0:
        return False
    if key == "coord" or key not in USUAL_KEYS:
        return True
    return bool(sampled(values, scan.rows).any()) and not is_blank(values, scan.rows)
