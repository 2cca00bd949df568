"""scikit-learn's handwritten digits (UCI's Optical Recognition of Handwritten Digits, by Alpaydin and Kaynak)."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pimm.datasets.builder import DATASETS
from pimm.utils.errors import ConfigError, import_extra


@cache
def _table() -> np.ndarray:
    # Reading scikit-learn's file spares importing the library, which takes longer than the example trains.
    spec = find_spec("sklearn")
    file = Path(spec.origin).parent / "datasets/data/digits.csv.gz" if spec and spec.origin else None
    if file is not None and file.is_file():
        return np.loadtxt(file, delimiter=",", dtype=np.int64)
    digits = import_extra("sklearn.datasets", "examples").load_digits()
    return np.column_stack([digits.data, digits.target]).astype(np.int64)


def load_digits(split: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images (N, 8, 8) with values from 0 to 16, and int64 labels. Every fifth image is held out as "val"."""
    if split not in ("train", "val"):
        raise ConfigError(f"split={split!r} must be 'train' or 'val'.")
    table = _table()
    rows = table[(np.arange(len(table)) % 5 == 4) == (split == "val")]
    return rows[:, :64].reshape(-1, 8, 8).astype(np.uint8), rows[:, 64].copy()


@DATASETS.register_module()
class DigitsPointCloud(torch.utils.data.Dataset[dict[str, Any]]):
    """Each digit as a cloud of its inked pixels. `jitter` is the deviation of noise on `coord`, which spans -1 to 1."""

    def __init__(self, split: str = "train", jitter: float = 0.0) -> None:
        images, labels = load_digits(split)
        self.jitter = jitter
        self.labels = labels.tolist()
        self.clouds = []
        for image in images:
            rows, columns = image.nonzero()
            points = np.stack([columns / 3.5 - 1, 1 - rows / 3.5, 0 * rows, image[rows, columns] / 16], axis=1)
            self.clouds.append(torch.from_numpy(points.astype(np.float32)))

    def __len__(self) -> int:
        return len(self.clouds)

    def __getitem__(self, index: int) -> dict[str, Any]:
        cloud = self.clouds[index]
        coord = cloud[:, :3]
        if self.jitter:
            coord = torch.normal(coord, self.jitter)
        return {
            "coord": coord,
            "feat": cloud[:, 3:],
            "category": torch.tensor([self.labels[index]]),
            "offset": torch.tensor([len(cloud)]),
        }
