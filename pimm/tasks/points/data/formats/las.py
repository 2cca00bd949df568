"""LAS and LAZ files, through laspy."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pimm.tasks.points.data.formats.base import RGB, CloudFile, Columns
from pimm.tasks.points.data.formats.las_layout import Layout
from pimm.tasks.points.data.units import Frame, frame_of_crs, metres_per_epsg_unit
from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.fs import AnyPath

if TYPE_CHECKING:
    from laspy import PointFormat
    from laspy.vlrs.known import ExtraBytesStruct

logger = logging.getLogger("pimm")

#: The standard's classes (LAS 1.4 R15, table 17).
ASPRS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    8: "model key point",
    9: "water",
    10: "rail",
    11: "road surface",
    12: "overlap",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}
ASPRS_UNLABELLED = (0, 1)

# For each point format without colour, the one that adds it.
_WITH_COLOR = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}
_POINTS_PER_CHUNK = 1_000_000
_LONGEST_NAME = 32
# GeoTIFF keys.
_MODEL_TYPE = 1024
_LINEAR_UNIT = 3076
_VERTICAL_UNIT = 4099
_PROJECTED = 1


class LasFile(CloudFile):
    """A copy keeps the header, every record and every field as they are stored. New fields are extra bytes."""

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._laspy = import_extra("laspy", "points")
        with self.stream() as stream:
            self._layout = Layout.read(stream)  # First, since laspy follows a damaged count of records for hours.
        with self._laspy.open(self.stream()) as reader:
            self._header = reader.header
            expected = reader.header.point_count
            stored = reader.read().points.array
        if len(stored) != expected:
            raise ValueError(f"it is cut off after {len(stored)} of {expected} points")
        self._descriptors = self._read_descriptors()
        point_format = self._point_format(self._header.point_format.id, self._descriptors)
        self._points = self._laspy.ScaleAwarePointRecord(
            stored.view(point_format.dtype()), point_format, self._header.scales, self._header.offsets
        )
        # X, Y and Z are the stored integers, and x, y and z the coordinates.
        self.names = [name.lower() if name in ("X", "Y", "Z") else name for name in point_format.dimension_names]

    def _read_descriptors(self) -> "list[ExtraBytesStruct]":
        """One for each extra field, and one more for any bytes that the file does not describe."""
        size = self._header.point_format.num_extra_bytes
        if size == 0:
            return []
        record = self._laspy.vlrs.known.ExtraBytesVlr()
        record.parse_record_data(self._layout.descriptors())
        descriptors = record.extra_bytes_structs
        undescribed = size - sum(descriptor.dtype().itemsize for descriptor in descriptors)
        if undescribed > 0:
            descriptors.append(self._laspy.vlrs.known.ExtraBytesStruct(b"ExtraBytes", (0, undescribed)))
        return descriptors

    def _point_format(self, number: int, descriptors: "list[ExtraBytesStruct]") -> "PointFormat":
        record = self._laspy.vlrs.known.ExtraBytesVlr()
        record.extra_bytes_structs = descriptors
        point_format = self._laspy.PointFormat(number)
        for field in record.type_of_extra_dims():
            point_format.add_extra_dimension(field)
        return point_format

    def read(self, name: str) -> np.ndarray:
        """An extra field's no-data value is read as NaN."""
        values = np.asarray(self._points[name])
        for descriptor in self._descriptors:
            if descriptor.format_name() == name and descriptor.data_type and descriptor.no_data is not None:
                is_missing = self._points.array[name] == descriptor.no_data
                if is_missing.any():
                    return np.where(is_missing, np.nan, values)
        return values

    def withheld(self) -> np.ndarray:
        return np.asarray(self._points["withheld"], dtype=bool)

    def frame(self) -> Frame | None:
        """From the WKT record, or else from the GeoTIFF keys, which may state a unit without a known system."""
        pyproj = import_extra("pyproj", "points")
        try:
            crs = self._header.parse_crs()
        except pyproj.exceptions.CRSError:
            logger.info(f"PROJ cannot read the coordinate system of {self.path}, so it is taken to state none.")
            crs = None
        keys = {
            key.id: key.value_offset
            for record in self._header.vlrs.get("GeoKeyDirectoryVlr")
            for key in record.geo_keys
        }
        vertical = metres_per_epsg_unit(keys.get(_VERTICAL_UNIT))
        # For a projection that has no EPSG code, laspy returns the geographic system beneath it.
        if crs is not None and not (crs.is_geographic and keys.get(_MODEL_TYPE) == _PROJECTED):
            return frame_of_crs(crs, vertical)
        horizontal = metres_per_epsg_unit(keys.get(_LINEAR_UNIT))
        if horizontal is None:
            return None
        return Frame(horizontal, vertical or horizontal)

    def has_asprs_codes(self, name: str) -> bool:
        return name == "classification"

    def largest_code(self, name: str) -> int | None:
        point_format = self._points.point_format
        if name not in point_format.standard_dimension_names:
            return None
        return int(point_format.dimension_by_name(name).max)

    @classmethod
    def copy_name(cls, name: str) -> str:
        return re.sub(r"\.copc(?=\.laz$)", "", name, flags=re.IGNORECASE)

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        standard = set(self._points.point_format.standard_dimension_names)
        descriptors = [descriptor for descriptor in self._descriptors if descriptor.format_name() not in columns]
        descriptors += [self._describe(name, values) for name, values in columns.items() if name not in standard]
        layout = self._layout.with_descriptors(b"".join(map(bytes, descriptors)))
        number = self._points.point_format.id
        if color is not None:
            number = _WITH_COLOR.get(number, number)
            layout = layout.with_minor_version(2)  # Colour came with LAS 1.2.
            columns = {**columns, **dict(zip(RGB, color.T.astype(np.uint16) * 257, strict=True))}
        point_format = self._point_format(number, descriptors)
        with open(path, "wb+") as stream:
            layout.write(
                stream,
                self._chunks(point_format, columns),
                number,
                point_format.size,
                point_format.num_extra_bytes,
                compress=self._header.are_points_compressed,
            )

    def _describe(self, name: str, values: np.ndarray) -> "ExtraBytesStruct":
        if not name.isascii() or len(name) > _LONGEST_NAME:
            raise ConfigError(f"A LAS field cannot be named {name!r}. Use up to {_LONGEST_NAME} ASCII characters.")
        data_type = self._laspy.extradims.get_id_for_extra_dim_type(values.dtype)
        descriptor = self._laspy.vlrs.known.ExtraBytesStruct(name.encode(), data_type, b"Predicted by pimm")
        descriptor.options = 0  # It states no range, no scale and no no-data value.
        return descriptor

    def _chunks(self, point_format: "PointFormat", columns: Columns) -> Iterator[np.ndarray]:
        for start in range(0, len(self._points), _POINTS_PER_CHUNK):
            rows = slice(start, start + _POINTS_PER_CHUNK)
            stored = self._points.array[rows]
            chunk = self._laspy.PackedPointRecord.zeros(len(stored), point_format)
            for name in stored.dtype.names:
                if name not in columns:
                    chunk.array[name] = stored[name]
            for name, values in columns.items():
                chunk[name] = values[rows]
            yield chunk.array


def write_new_laz(path: Path, fields: Columns, wkt: str | None = None) -> None:
    """Write `x`, `y`, `z` and further fields as a LAZ 1.4 file, for a format that has no place for a class.

    `red`, `green` and `blue` run from 0 to 255. A field that does not fit the standard's becomes an extra one.
    A point without coordinates is written as withheld.
    """
    laspy = import_extra("laspy", "points")
    header = laspy.LasHeader(version="1.4", point_format=7 if "red" in fields else 6)
    coord = np.column_stack([fields[axis] for axis in "xyz"])
    is_valid = np.isfinite(coord).all(axis=1)
    valid = coord[is_valid] if is_valid.any() else np.zeros((1, 3))
    header.offsets = np.round((valid.min(axis=0) + valid.max(axis=0)) / 2)
    # A tenth of a millimetre, or the finest power of ten at which 32 bits span the cloud.
    reach = max(float(np.abs(valid - header.offsets).max()), 1.0)
    header.scales = np.full(3, max(1e-4, 10 ** np.ceil(np.log10(reach / 2e9))))
    coord[~is_valid] = header.offsets
    if wkt:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    header.global_encoding.wkt = True

    stored = {"withheld": ~is_valid} | {name: values for name, values in fields.items() if name not in ("x", "y", "z")}
    for name in list(stored):
        values = stored[name]
        if name in RGB:
            stored[name] = np.nan_to_num(values * 257.0).round().astype(np.uint16)
        elif name not in header.point_format.standard_dimension_names:
            header.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
        elif not _fits(values, header.point_format.dimension_by_name(name).max):
            stored[f"scalar_{name}"] = stored.pop(name)
            header.add_extra_dim(laspy.ExtraBytesParams(f"scalar_{name}", values.dtype))
            if name == "intensity":
                stored[name] = _stretched(values)
    for record in header.vlrs.get("ExtraBytesVlr"):
        for descriptor in record.extra_bytes_structs:
            descriptor.options = 0  # laspy would state a false range.

    data = laspy.LasData(header)
    data.x, data.y, data.z = coord.T
    data.return_number[:] = 1
    data.number_of_returns[:] = 1
    for name, values in stored.items():
        data[name] = values.astype(np.asarray(data[name]).dtype)
    with open(path, "wb+") as stream:
        data.write(stream, do_compress=True)


def _fits(values: np.ndarray, largest: float) -> bool:
    return bool(np.all((values >= 0) & (values <= largest) & (values == np.round(values))))


def _stretched(values: np.ndarray) -> np.ndarray:
    """From 0, or from the lowest value if that is negative, to the highest, as 16 bits."""
    values = np.nan_to_num(values)
    values = values - values.min(initial=0)
    return (values * (65535 / max(values.max(initial=0), 1))).round().astype(np.uint16)
