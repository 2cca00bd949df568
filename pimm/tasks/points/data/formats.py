"""Reads the fields of PLY, LAS, LAZ, NPZ and HDF5 files through their libraries, and writes them again with more."""

import io
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pimm.utils.errors import ConfigError, import_extra, raise_storage_error
from pimm.utils.fs import AnyPath, open_file

_RGB = ("red", "green", "blue")


class CloudFile:
    """One file. `names` lists its fields, each an array with one row per point."""

    names: Sequence[str]

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._content = None
        if not isinstance(path, Path):  # Fetched first, since a C library would hide an outage behind its own error.
            with open_file(path) as file:
                self._content = file.read()

    def source(self) -> Any:
        """What a library can open."""
        return str(self.path) if self._content is None else io.BytesIO(self._content)

    def read(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def write(self, path: Path, prediction: np.ndarray, color: np.ndarray | None) -> None:
        """Write a copy with the field `prediction`, and with the points' colours (N, 3) in uint8 if they are given."""
        raise NotImplementedError


class PlyFile(CloudFile):
    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._library = import_extra("plyfile", "points")
        try:
            self._data = self._library.PlyData.read(self.source())
        except UnicodeDecodeError as error:
            raise ValueError("its text is not all ASCII, as PLY requires. Look at its header's comments") from error
        self._vertices = self._data["vertex"]
        self.names = self._vertices.data.dtype.names

    def read(self, name: str) -> np.ndarray:
        return self._vertices.data[name]

    def write(self, path: Path, prediction: np.ndarray, color: np.ndarray | None) -> None:
        columns = {name: self.read(name) for name in self.names} | {"prediction": prediction}
        if color is not None:
            columns.update(zip(_RGB, color.T, strict=True))
        lists = [item for item in self._vertices.properties if isinstance(item, self._library.PlyListProperty)]
        vertices = self._library.PlyElement.describe(
            np.rec.fromarrays(list(columns.values()), dtype=[(name, values.dtype) for name, values in columns.items()]),
            "vertex",
            len_types={item.name: item.len_dtype for item in lists},
            val_types={item.name: item.val_dtype for item in lists},
            comments=self._vertices.comments,
        )
        self._data.elements = [vertices if element is self._vertices else element for element in self._data.elements]
        self._data.write(str(path))


class LasFile(CloudFile):
    # For each point format without colour, the one that adds it.
    _COLOURED = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._library = import_extra("laspy", "points")
        with self._library.open(self.source()) as reader:
            expected, self._data = reader.header.point_count, reader.read()
        if len(self._data.points) != expected:
            raise ValueError(f"it is cut off after {len(self._data.points)} of {expected} points")
        # X, Y and Z are the stored integers, and x, y and z the coordinates.
        self.names = [name.lower() if name in "XYZ" else name for name in self._data.point_format.dimension_names]

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._data[name])

    def write(self, path: Path, prediction: np.ndarray, color: np.ndarray | None) -> None:
        data = self._data
        # A COPC file's index names byte ranges, which hold no longer. Without it, it is an ordinary LAZ file.
        for records in (data.vlrs, data.evlrs or []):
            records[:] = [record for record in records if record.user_id != "copc"]
        if color is not None:
            if data.point_format.id in self._COLOURED:
                data = self._library.convert(data, point_format_id=self._COLOURED[data.point_format.id])
            data.red, data.green, data.blue = color.T.astype(np.uint16) * 257
        if "prediction" in self.names:
            data.remove_extra_dim("prediction")
        data.add_extra_dim(self._library.ExtraBytesParams("prediction", prediction.dtype))
        data["prediction"] = prediction
        with open(path, "wb+") as file:
            data.write(file, do_compress=self.path.suffix.lower() == ".laz")


class NpzFile(CloudFile):
    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        with zipfile.ZipFile(self.source()) as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist()]

    def read(self, name: str) -> np.ndarray:
        with np.load(self.source(), allow_pickle=False) as arrays:
            return arrays[name]

    def write(self, path: Path, prediction: np.ndarray, color: np.ndarray | None) -> None:
        added = {"prediction.npy": prediction} | ({} if color is None else {"color.npy": color})
        with zipfile.ZipFile(self.source()) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
            for member in source.infolist():
                if member.filename not in added:
                    target.writestr(member, source.read(member))
            for name, values in added.items():
                with target.open(name, "w", force_zip64=True) as file:
                    np.save(file, values)


class Hdf5File(CloudFile):
    """A field is a dataset, by its path, or a column of a compound dataset, as in `points/x`."""

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._library = import_extra("h5py", "points")
        self._places: dict[str, tuple[str, Any]] = {}
        with self._library.File(self.source(), "r") as file:
            file.visititems(self._note)
        self.names = list(self._places)

    def _note(self, name: str, item: Any) -> None:
        if isinstance(item, self._library.Dataset):
            columns = {f"{name}/{column}": (name, column) for column in item.dtype.names or ()}
            self._places |= columns or {name: (name, ())}

    def read(self, name: str) -> np.ndarray:
        dataset, column = self._places[name]
        with self._library.File(self.source(), "r") as file:
            return np.asarray(file[dataset][column])

    def write(self, path: Path, prediction: np.ndarray, color: np.ndarray | None) -> None:
        with open_file(self.path) as source, open(path, "wb") as copy:
            shutil.copyfileobj(source, copy)
        with self._library.File(path, "r+") as file:
            for name, values in (("prediction", prediction), ("color", color)):
                if values is not None:
                    if name in file:
                        del file[name]
                    file[name] = values


FORMATS: dict[str, type[CloudFile]] = {
    ".ply": PlyFile,
    ".las": LasFile,
    ".laz": LasFile,
    ".npz": NpzFile,
    ".h5": Hdf5File,
    ".hdf5": Hdf5File,
}


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Names the file in whatever its library raises."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        raise_storage_error(error)
        raise ConfigError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def open_cloud(path: AnyPath) -> CloudFile:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"{path} is not a cloud file. Those end in {', '.join(FORMATS)}.")
    with reading(path):
        return FORMATS[path.suffix.lower()](path)
