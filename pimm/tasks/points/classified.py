"""What a model has said of each point of a scan."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pimm.tasks.points.data.scan import Scan
from pimm.tasks.points.drawing import class_colors, instance_colors

_MOST_NEIGHBOURS = 1_000_000


@dataclass
class Classified:
    """One row for each point of the file."""

    #: The class's number, or -1 for a point without coordinates.
    classes: np.ndarray
    #: The class's probability. It is 0 where the model has not seen the point.
    confidence: np.ndarray
    #: The label code of each class. Empty if the classes' numbers are the codes.
    codes: Mapping[int, int]
    #: The object's number, from 1, or 0 for none. None unless the model finds objects.
    instance: np.ndarray | None = None

    @classmethod
    def empty(cls, size: int, codes: Mapping[int, int]) -> "Classified":
        return cls(np.full(size, -1, np.int32), np.zeros(size, np.float32), codes)

    def fill_from_neighbours(self, scan: Scan) -> None:
        """Give each stray or withheld point the class of a classified point near it."""
        from scipy.spatial import KDTree

        is_left_out = self.classes < 0
        is_left_out[scan.rows_without_coord] = False
        if len(scan.rows) and is_left_out.any():
            coord = scan.cloud["coord"]
            neighbours = scan.rows[:: len(scan.rows) // _MOST_NEIGHBOURS + 1]
            _, nearest = KDTree(coord[neighbours]).query(coord[is_left_out])
            self.classes[is_left_out] = self.classes[neighbours[nearest]]

    def prediction(self) -> np.ndarray:
        """The classes as label codes."""
        if not self.codes:
            return self.classes.copy()
        table = [self.codes.get(label, -1) for label in range(self.classes.max(initial=0) + 1)]
        return np.array([*table, -1], dtype=np.int32)[self.classes]

    def colors(self) -> np.ndarray:
        """By instance if there are any, and otherwise by class."""
        if self.instance is None:
            return class_colors(self.classes)
        return instance_colors(self.instance - 1)

    def columns(self, field: str) -> dict[str, np.ndarray]:
        """The arrays to deliver, with the codes under the name `field`."""
        columns = {field: self.prediction(), "confidence": self.confidence}
        if self.instance is not None:
            columns["instance"] = self.instance
        return columns
