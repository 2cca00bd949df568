"""Arrays in memory, behind the interface of a file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pimm.tasks.points.data.formats.base import CloudFile


class ArrayCloud(CloudFile):
    def __init__(self, arrays: Mapping[str, ArrayLike]) -> None:
        super().__init__(Path("the cloud"))
        self._arrays = arrays
        self.names = list(arrays)

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._arrays[name])
