"""The file formats of point clouds. Each is a thin adapter over the format's library."""

from collections.abc import Iterator
from contextlib import contextmanager

from pimm.tasks.points.data.formats.arrays import Hdf5File, NpzFile
from pimm.tasks.points.data.formats.base import CloudFile
from pimm.tasks.points.data.formats.e57 import E57File
from pimm.tasks.points.data.formats.las import LasFile
from pimm.tasks.points.data.formats.pcd import PcdFile
from pimm.tasks.points.data.formats.ply import PlyFile
from pimm.tasks.points.data.formats.text import PtsFile, TextFile
from pimm.utils.errors import ConfigError, raise_storage_error
from pimm.utils.fs import AnyPath

__all__ = ["FORMATS", "CloudFile", "format_of", "is_cloud", "open_cloud", "reading"]

FORMATS: dict[str, type[CloudFile]] = {
    ".ply": PlyFile,
    ".las": LasFile,
    ".laz": LasFile,
    ".pcd": PcdFile,
    ".e57": E57File,
    ".npz": NpzFile,
    ".h5": Hdf5File,
    ".hdf5": Hdf5File,
    ".pts": PtsFile,
    ".xyz": TextFile,
    ".csv": TextFile,
    ".txt": TextFile,
}
# Notes and lists beside the scans have these endings too.
_SHARED_SUFFIXES = (".csv", ".txt")


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turns whatever a format's library raises into a `ConfigError` that names the file."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except BaseException as error:
        # A library that is written in Rust, as the reader of LAZ is, may fail with an error that is no `Exception`.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise_storage_error(error)
        raise ConfigError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def format_of(path: AnyPath) -> type[CloudFile]:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"{path} is not a cloud file. Those end in {', '.join(FORMATS)}.")
    return FORMATS[path.suffix.lower()]


def is_cloud(path: AnyPath) -> bool:
    """Whether a file that was found in a folder is a point cloud."""
    if path.suffix.lower() in _SHARED_SUFFIXES:
        with reading(path):
            return TextFile.holds_table(path)
    return path.suffix.lower() in FORMATS


def open_cloud(path: AnyPath) -> CloudFile:
    with reading(path):
        return format_of(path)(path)
