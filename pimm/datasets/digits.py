"""scikit-learn's handwritten digits (UCI's Optical Recognition of Handwritten Digits, by Alpaydin and Kaynak)."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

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
