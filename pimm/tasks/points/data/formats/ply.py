"""PLY files, through plyfile."""

from pathlib import Path

import numpy as np

from pimm.tasks.points.data.formats.base import RGB, CloudFile, Columns, with_columns
from pimm.utils.errors import import_extra
from pimm.utils.fs import AnyPath


class PlyFile(CloudFile):
    """The fields are the vertices' properties. A copy keeps the faces, the comments and the encoding."""

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._plyfile = import_extra("plyfile", "points")
        try:
            with self.stream() as stream:
                self._data = self._plyfile.PlyData.read(stream)
        except UnicodeDecodeError as error:
            raise ValueError("its text is not all ASCII, as PLY requires. Look at its header's comments") from error
        self._vertices = self._data["vertex"]
        self.names = self._vertices.data.dtype.names

    def read(self, name: str) -> np.ndarray:
        return self._vertices.data[name]

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        table = self._vertices.data
        if color is not None:
            # Viewers read a float colour as 0 to 1, so the stored type is not kept.
            table = table[[name for name in self.names if name not in RGB]]
            columns = {**columns, **dict(zip(RGB, color.T, strict=True))}
        lists = [entry for entry in self._vertices.properties if isinstance(entry, self._plyfile.PlyListProperty)]
        vertices = self._plyfile.PlyElement.describe(
            with_columns(table, columns),
            "vertex",
            len_types={entry.name: entry.len_dtype for entry in lists},
            val_types={entry.name: entry.val_dtype for entry in lists},
            comments=self._vertices.comments,
        )
        self._data.elements = [vertices if element.name == "vertex" else element for element in self._data.elements]
        self._data.write(str(path))
