"""Reads a cloud file as a model should see it: in the run's units and scales, without the points it cannot use."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pimm.tasks.points.data.arrays import LABELS, Cloud, converted_cloud
from pimm.tasks.points.data.fields import USUAL_KEYS, Fields, describe_missing, locate, read_located
from pimm.tasks.points.data.formats import CloudFile, reading
from pimm.tasks.points.data.record import (
    Record,
    check_in_range,
    describe_feature,
    intensity_scaling,
    is_blank,
    sampled,
    usual_range,
)
from pimm.tasks.points.data.strays import find_strays, point_spacing
from pimm.tasks.points.data.units import Frame, check_unit, converted, frame_of_unit, looks_like_degrees, unit_name
from pimm.utils.errors import ConfigError

#: A scan that states no unit is refused when its spacing is this many times off the run's.
_ANOTHER_UNIT = 50
_FEWEST_POINTS_FOR_SPACING = 1000


@dataclass
class Scan:
    """A file's arrays, with one row for each of its points."""

    cloud: Cloud
    #: The rows that the model gets, in ascending order.
    rows: np.ndarray
    #: The rows that have no coordinates. In `cloud` they repeat another point's.
    rows_without_coord: np.ndarray
    #: The file's fields for each of our keys.
    parts: dict[str, list[str]]
    #: The units that the file, or the reader, states.
    frame: Frame | None
    #: The usual distance between neighbours, where it had to be measured.
    spacing: float | None = None
    #: What was left out or converted, for the log.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ScanReader:
    """How a run reads its files."""

    fields: Fields
    #: The files' unit, where they state none or a wrong one.
    unit: str | None = None
    #: With it, the features that the run reads must be there, and are brought to its scale.
    record: Record | None = None
    drop_strays: bool = False
    #: Without a record, whether to convert the files that state a unit to metres.
    to_metres: bool = False
    #: Without a record, whether a file may lack a feature that `fields` names.
    allow_missing: bool = False

    def __post_init__(self) -> None:
        check_unit(self.unit)

    def read(self, file: CloudFile) -> Scan:
        parts = self._locate(file)
        arrays = read_located(file, parts)
        notes: list[str] = []
        with reading(file.path):
            frame = file.frame() if self.unit is None else frame_of_unit(self.unit)
            is_finite = self._place(arrays, frame, notes)
        _fill_missing_values(arrays, notes)
        cloud = _checked(arrays, file, parts)

        if "instance" in cloud and "segment" in self.fields and self.fields["segment"] is None:
            cloud["segment"] = (cloud["instance"] > 0).astype(np.int32)
            parts["segment"] = parts["instance"]

        is_usable = is_finite.copy()
        withheld = file.withheld()
        if withheld is not None and withheld.any():
            is_usable &= ~withheld
            notes.append(f"{_points(withheld.sum())} withheld")
        scan = Scan(cloud, np.flatnonzero(is_usable), np.flatnonzero(~is_finite), parts, frame, notes=notes)
        if self.drop_strays:
            _drop_strays(scan)
        if self.record is not None:
            _check_spacing(scan, self.record, str(file.path))
            self._match_features(scan, self.record, file)
        return scan

    def _locate(self, file: CloudFile) -> dict[str, list[str]]:
        if self.record is not None:
            required = self.record.features.keys() - self.record.optional
            return locate(file, self.fields, optional=self.fields.keys() - required)
        return locate(file, self.fields, optional=list(self.fields) if self.allow_missing else ())

    def _place(self, arrays: Cloud, frame: Frame | None, notes: list[str]) -> np.ndarray:
        """Convert the coordinates. Returns which points have any."""
        coord = arrays["coord"]
        if coord.ndim != 2 or coord.shape[1] != 3 or coord.dtype.kind not in "iuf" or len(coord) == 0:
            return np.ones(coord.shape[:1], dtype=bool)  # Checked with the other arrays.
        if frame is None and looks_like_degrees(coord):
            raise ValueError(
                "its x and y look like longitude and latitude, and it states no coordinate system. "
                "Give unit='degree', or the unit that it has"
            )
        if frame is not None:
            coord = self._in_wanted_unit(coord, frame, notes)
        is_finite = np.asarray(np.isfinite(coord).all(axis=1))
        if not is_finite.any():
            raise ValueError("all its coordinates are NaN or infinite")
        if not is_finite.all():
            coord = np.where(is_finite[:, None], coord, coord[is_finite.argmax()])
            notes.append(f"{_points((~is_finite).sum())} without coordinates")
        arrays["coord"] = coord
        return is_finite

    def _in_wanted_unit(self, coord: np.ndarray, frame: Frame, notes: list[str]) -> np.ndarray:
        unit = 1.0 if self.to_metres else None
        if self.record is not None:
            unit = self.record.unit
        result = converted(coord, frame, unit)
        if frame.geographic is not None:
            notes.append("projected from degrees")
        elif self.record is not None and result is not coord:
            notes.append(f"converted to {unit_name(self.record.unit)}")
        return result

    def _match_features(self, scan: Scan, record: Record, file: CloudFile) -> None:
        for key, width in record.features.items():
            if key == "coord":
                continue
            values = scan.cloud.get(key)
            # A further feature may well be constant, as the return number is over bare ground.
            is_missing = values is None or (key in USUAL_KEYS and is_blank(values, scan.rows))
            if values is not None and not is_missing:
                scan.cloud[key] = _on_scale(scan, key, record, str(file.path))
            elif key in record.optional or len(scan.rows) == 0:
                scan.cloud[key] = np.zeros((len(scan.cloud["coord"]), width), np.float32)
                scan.notes.append(f"no {describe_feature(key)}, read as zeros")
            elif values is None:
                missing = describe_missing(str(file.path), file.names, key, self.fields)
                raise ConfigError(f"The model reads {describe_feature(key)}. {missing}")
            else:
                raise ConfigError(
                    f"The model reads {describe_feature(key)}, and {file.path} has the same value in "
                    f"{', '.join(scan.parts[key])} at every point. Fill it in, or train with fields=dict({key}=None)."
                )


def _on_scale(scan: Scan, key: str, record: Record, source: str) -> np.ndarray:
    values = scan.cloud[key]
    if values.ndim == 1:
        values = values[:, None]
    if len(scan.rows) == 0:
        return values
    if values.shape[1] != record.features[key]:
        raise ConfigError(f"{source}: {key} has {values.shape[1]} columns, and the model reads {record.features[key]}.")
    if key not in record.ranges:
        return values
    sample = sampled(values, scan.rows)
    if key != "strength":
        check_in_range(key, sample, record.ranges[key], source)
        return values
    scaling = intensity_scaling(usual_range(key, sample), record.ranges[key])
    if scaling is None:
        return values
    scan.notes.append("intensity brought to the run's scale")
    gain, offset = scaling
    return values * gain.astype(np.float32) + offset.astype(np.float32)


def _fill_missing_values(arrays: Cloud, notes: list[str]) -> None:
    """NaN becomes -1 in labels, and 0 in features, as for a point whose normal could not be estimated."""
    for key, values in arrays.items():
        if key == "coord" or values.dtype.kind != "f":
            continue
        # Some tools mark a missing label with the largest number that there is.
        is_missing = ~(np.abs(values) < np.finfo(np.float32).max)
        if not is_missing.any():
            continue
        arrays[key] = np.where(is_missing, -1 if key in LABELS else 0, values)
        if key not in LABELS:
            count = is_missing.reshape(len(values), -1).any(axis=1).sum()
            notes.append(f"{_points(count)} with NaN in {key}, read as 0")


def _checked(arrays: Cloud, file: CloudFile, parts: Mapping[str, list[str]]) -> Cloud:
    try:
        cloud = converted_cloud(arrays, str(file.path), {key: ", ".join(names) for key, names in parts.items()})
    except ValueError as error:
        raise ConfigError(str(error)) from None
    for key, values in cloud.items():
        if values.shape[:1] != cloud["coord"].shape[:1]:
            raise ConfigError(f"{file.path}: {key} has shape {values.shape}, for {len(cloud['coord'])} points.")
    return cloud


def _drop_strays(scan: Scan) -> None:
    scan.spacing = point_spacing(scan.cloud["coord"], scan.rows)
    is_stray = find_strays(scan.cloud["coord"], scan.rows, scan.spacing)
    if is_stray.any():
        scan.rows = scan.rows[~is_stray]
        scan.notes.append(f"{_points(is_stray.sum())} far from all others, which the model does not see")


def _check_spacing(scan: Scan, record: Record, source: str) -> None:
    if scan.frame is not None or not scan.spacing or not record.spacing or len(scan.rows) < _FEWEST_POINTS_FOR_SPACING:
        return
    if not 1 / _ANOTHER_UNIT < scan.spacing / record.spacing < _ANOTHER_UNIT:
        raise ConfigError(
            f"{source} states no unit, and its points lie {scan.spacing:.2g} apart, where the run's lie "
            f"{record.spacing:.2g} {unit_name(record.unit)} apart. Give its unit, as in --unit mm or unit='mm'."
        )


def _points(count: int | np.integer) -> str:
    return "1 point" if count == 1 else f"{count:,} points"
