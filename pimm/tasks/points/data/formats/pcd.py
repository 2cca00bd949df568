"""The Point Cloud Library's PCD files, through pypcd4."""

import io
import re
from pathlib import Path

import numpy as np

from pimm.tasks.points.data.formats.base import CloudFile, Columns, pack_colors, with_columns
from pimm.utils.errors import import_extra
from pimm.utils.fs import AnyPath

_LONGEST_HEADER = 4096


class PcdFile(CloudFile):
    """A copy keeps the grid of an organised cloud and the viewpoint. One of an ASCII file is binary, which is exact."""

    def __init__(self, path: AnyPath) -> None:
        super().__init__(path)
        self._pypcd = import_extra("pypcd4", "points")
        with self.stream() as stream:
            content = stream.read()
        if re.search(rb"DATA\s+ascii", content[:_LONGEST_HEADER]):
            # PCL parts values by any white space, and pypcd4 by exactly one space.
            content = b"\n".join(b" ".join(line.split()) for line in content.splitlines())
        cloud = self._pypcd.PointCloud.from_fileobj(io.BytesIO(content))
        self._header = cloud.metadata
        self._table = np.atleast_1d(cloud.pc_data)
        if len(self._table) != self._header.points:
            raise ValueError(f"it is cut off after {len(self._table)} of {self._header.points} points")
        self.names = self._table.dtype.names or ()

    def read(self, name: str) -> np.ndarray:
        return self._table[name]

    def write(self, path: Path, columns: Columns, color: np.ndarray | None) -> None:
        table = with_columns(self._table, columns)
        if color is not None:
            name = "rgba" if "rgba" in self.names else "rgb"
            if name not in self.names:
                table = with_columns(table, {name: np.zeros(len(table), np.float32)})
            table[name] = pack_colors(color).view(table.dtype[name])

        # A field with several values a point is one entry of the header, and several columns of the table.
        counts = dict(zip(self._header.fields, self._header.count, strict=True))
        counts |= {name: 1 for name in table.dtype.names or () if name not in self.names}
        first_columns = np.cumsum([0, *counts.values()])[:-1]
        types = [table.dtype[int(column)] for column in first_columns]
        header = self._header.derive(
            fields=tuple(counts),
            count=tuple(counts.values()),
            size=tuple(dtype.itemsize for dtype in types),
            type=tuple(dtype.kind.upper() for dtype in types),
        )
        # ASCII would round the values, and PDAL does not read the compressed encoding.
        self._pypcd.PointCloud(header, table).save(path, self._pypcd.Encoding.BINARY)
