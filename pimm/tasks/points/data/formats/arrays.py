"""Files of named arrays: NumPy's NPZ, and HDF5 through h5py."""

import io
import zipfile
from pathlib import Path

import numpy as np

from pimm.tasks.points.data.formats.base import CloudFile, Columns, with_columns
from pimm.utils.errors import import_extra
from pimm.utils.fs import AnyPath


class NpzFile(CloudFile):
    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        with self.stream() as stream, zipfile.ZipFile(stream) as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist()]

    def read(self, name: str) -> np.ndarray:
        with self.stream() as stream, np.load(stream, allow_pickle=False) as arrays:
            return arrays[name]

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        added = {f"{name}.npy": values for name, values in _with_color(columns, color).items()}
        with (
            self.stream() as stream,
            zipfile.ZipFile(stream) as source,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target,
        ):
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
        self._h5py = import_extra("h5py", "points")
        #: Each field's dataset, and its column if the dataset is compound.
        self._places: dict[str, tuple[str, str | None]] = {}
        with self.stream() as stream, self._h5py.File(stream, "r") as file:
            file.visititems(self._note_fields)
        self.names = list(self._places)

    def _note_fields(self, name: str, item: object) -> None:
        if not isinstance(item, self._h5py.Dataset):
            return
        if item.dtype.names is None:
            self._places[name] = (name, None)
        for column in item.dtype.names or ():
            self._places[f"{name}/{column}"] = (name, column)

    def read(self, name: str) -> np.ndarray:
        dataset, column = self._places[name]
        with self.stream() as stream, self._h5py.File(stream, "r") as file:
            return np.asarray(file[dataset][column or ()])

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        # The copy is edited in memory, because HDF5 does not report a write that fails while it closes a file.
        with self.stream() as stream:
            copy = io.BytesIO(stream.read())
        with self._h5py.File(copy, "r+") as file:
            for name, values in _with_color(columns, color).items():
                dataset, column = self._places.get(name, (name, None))
                attributes = {}
                if column is not None:
                    values = with_columns(file[dataset][()], {column: values})
                if dataset in file:
                    attributes = dict(file[dataset].attrs)
                    del file[dataset]
                file[dataset] = values
                file[dataset].attrs.update(attributes)
        path.write_bytes(copy.getbuffer())


def _with_color(columns: Columns, color: np.ndarray | None) -> Columns:
    return columns if color is None else {**columns, "color": color}
