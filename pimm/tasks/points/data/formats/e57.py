"""E57 files, through pye57's binding of libE57Format."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pimm.tasks.points.data.formats.base import RGB, CloudFile, Columns
from pimm.tasks.points.data.formats.las import write_new_laz
from pimm.tasks.points.data.units import Frame
from pimm.utils.errors import import_extra
from pimm.utils.fs import AnyPath

if TYPE_CHECKING:
    from pye57 import ScanHeader
    from pye57.libe57 import ImageFile

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_INVALID = ("cartesianInvalidState", "sphericalInvalidState")
_COLORS = dict(zip(("colorRed", "colorGreen", "colorBlue"), RGB, strict=True))
_NORMALS = {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}


class E57File(CloudFile):
    """All the scans of a file as one cloud, each moved by its pose. `point_source_id` numbers them from 1.

    E57 has no field for a class, so the copy is a LAZ file.
    """

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._pye57 = import_extra("pye57", "points")
        with self._opened() as file:
            root = file.root()
            scans = [self._read_scan(file, self._pye57.ScanHeader(node)) for node in root["data3D"]]
            self._wkt = root["coordinateMetadata"].value() if root.isDefined("coordinateMetadata") else ""
        for number, scan in enumerate(scans, 1):
            scan["point_source_id"] = np.full(len(scan["x"]), number, np.uint16)
        self.names = list(dict.fromkeys(["x", "y", "z", *(name for scan in scans for name in scan)]))
        self._fields = {name: _joined(scans, name) for name in self.names}

    @contextmanager
    def _opened(self) -> "Iterator[ImageFile]":
        with tempfile.TemporaryDirectory() as folder:
            local = self.path
            if not isinstance(local, Path):  # The library opens files by name only.
                local = Path(folder, "scan.e57")
                with self.stream() as stream, open(local, "wb") as copy:
                    shutil.copyfileobj(stream, copy)
            file = self._pye57.libe57.ImageFile(str(local), "r")
            try:
                yield file
            finally:
                file.close()

    def _read_scan(self, file: "ImageFile", scan: "ScanHeader") -> dict[str, np.ndarray]:
        libe57 = self._pye57.libe57
        stored = {name: np.empty(scan.point_count, np.float64) for name in scan.point_fields}
        if scan.point_count:
            buffers = libe57.VectorSourceDestBuffer()
            for name, values in stored.items():
                buffers.append(libe57.SourceDestBuffer(file, name, values, len(values), True, True))
            reader = scan.points.reader(buffers)
            reader.read()
            reader.close()

        coord = _cartesian(stored) @ scan.rotation_matrix.T + scan.translation
        for name in _INVALID:
            if name in stored:
                coord[stored[name] != 0] = np.nan
        fields = dict(zip("xyz", coord.T, strict=True))
        if _NORMALS.keys() <= stored.keys():
            normal = np.column_stack([stored[name] for name in _NORMALS]) @ scan.rotation_matrix.T
            fields |= dict(zip(_NORMALS.values(), normal.T.astype(np.float32), strict=True))
        for name, values in stored.items():
            if name in _COLORS:
                fields[_COLORS[name]] = _eight_bit(values, scan, name)
            elif name not in (*_CARTESIAN, *_SPHERICAL, *_INVALID, *_NORMALS):
                single = values.astype(np.float32)
                fields[name.rpartition(":")[2]] = single if np.array_equal(single, values) else values
        return fields

    def read(self, name: str) -> np.ndarray:
        return self._fields[name]

    def frame(self) -> Frame:
        """The standard prescribes metres."""
        return Frame(1.0, 1.0)

    def largest_code(self, name: str) -> int | None:
        return 255 if name == "classification" else None

    @classmethod
    def copy_name(cls, name: str) -> str:
        return f"{Path(name).stem}.laz"

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        fields = {**self._fields, **columns}
        if color is not None:
            fields |= dict(zip(RGB, color.T, strict=True))
        write_new_laz(path, fields, self._wkt if "[" in self._wkt else None)


def _cartesian(stored: Columns) -> np.ndarray:
    if _CARTESIAN[0] in stored:
        return np.column_stack([stored[name] for name in _CARTESIAN])
    distance, azimuth, elevation = (stored[name] for name in _SPHERICAL)
    level = distance * np.cos(elevation)
    return np.column_stack([level * np.cos(azimuth), level * np.sin(azimuth), distance * np.sin(elevation)])


def _eight_bit(values: np.ndarray, scan: "ScanHeader", name: str) -> np.ndarray:
    brightest = 255
    if scan.node.isDefined(f"colorLimits/{name}Maximum"):
        brightest = scan["colorLimits"][f"{name}Maximum"].value() or brightest
    return (values * (255 / brightest)).round().clip(0, 255).astype(np.uint8)


def _joined(scans: list[dict[str, np.ndarray]], name: str) -> np.ndarray:
    """A scan that lacks the field gives zeros."""
    parts = [scan[name] if name in scan else np.zeros(len(scan["x"]), np.uint8) for scan in scans]
    return np.concatenate(parts or [np.empty(0)])
