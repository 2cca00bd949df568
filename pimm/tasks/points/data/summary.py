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
    features = {}
    ranges = {}
    for key, width in _feature_widths(summaries).items():
        if key not in _FIXED_SCALE:
            low, high = _common_range(key, width, summaries)
            if low == high:  # It tells the model nothing.
                continue
            ranges[key] = [low, high]
        features[key] = width
    optional = [key for key in features if any(key not in summary.features for summary in summaries)]
    unit = _common_unit(summaries)
    spacing = _common_spacing(summaries, unit)
    return Record(features=features, ranges=ranges, optional=optional, unit=unit, spacing=spacing)


def _feature_widths(summaries: Sequence[Summary]) -> dict[str, int]:
    """Each feature's number of columns in the first file that has it. The usual features come first."""
    widths = {"coord": 3}
    for summary in summaries:
        for key, width in summary.features.items():
            widths.setdefault(key, width)
    return {key: widths[key] for key in sorted(widths, key=_rank)}


def _common_spacing(summaries: Sequence[Summary], unit: float) -> float:
    spacings = [summary.in_unit(unit).spacing for summary in summaries if summary.spacing]
    return float(np.median(spacings)) if spacings else 0.0


def _common_unit(summaries: Sequence[Summary]) -> float:
    """The unit of most points. If no file states one, metres."""
    units = [summary.unit for summary in summaries if summary.unit is not None]
    sizes = [summary.size for summary in summaries if summary.unit is not None]
    return units[_weighted_median(units, sizes)] if units else 1.0


def _rank(key: str) -> int:
    return USUAL_KEYS.index(key) if key in USUAL_KEYS else len(USUAL_KEYS)


def _common_range(key: str, width: int, summaries: Sequence[Summary]) -> Range:
    """For intensity the typical file's, since files from other sensors are scaled to it. Otherwise all files'."""
    holders = [summary for summary in summaries if summary.features.get(key) == width]
    ends = np.array([summary.ranges[key] for summary in holders])  # (files, 2, columns)
    if key == "strength":
        spans = (ends[:, 1] - ends[:, 0]).sum(axis=1)
        return ends[_weighted_median(spans.tolist(), [summary.size for summary in holders])].tolist()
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
    blocks = _blocks(scan)
    boxes = [bounding_box(coord, rows) for rows in blocks]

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
        counts=[_counts_in(scan, rows, codes) for rows in blocks],
        instance_counts=_instance_counts(scan, codes),
        instance_size=_instance_size(scan, spacing),
        checksum=zlib.crc32(places.tobytes()),
        notes=scan.notes,
    )


def _blocks(scan: Scan) -> list[np.ndarray]:
    """The rows of each rectangle from which held-out areas are put together."""
    if len(scan.rows) == 0:
        return []
    halvings = int(np.clip(np.log2(len(scan.rows) / _FEWEST_BLOCK_POINTS), 0, _MOST_HALVINGS))
    return halve(scan.cloud["coord"], scan.rows, halvings)


def _counts_in(scan: Scan, rows: np.ndarray, codes: np.ndarray | None) -> list[int]:
    """How many of `rows` have each code. Without codes, their number."""
    if codes is None:
        return [len(rows)]
    places = np.searchsorted(codes, scan.cloud["segment"][rows])
    return np.bincount(places, minlength=len(codes)).tolist()


def _instance_rows(scan: Scan) -> np.ndarray:
    if "instance" not in scan.cloud:
        return scan.rows[:0]
    return scan.rows[scan.cloud["instance"][scan.rows] > 0]


def _instance_counts(scan: Scan, codes: np.ndarray | None) -> list[int]:
    return [] if codes is None else _counts_in(scan, _instance_rows(scan), codes)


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
