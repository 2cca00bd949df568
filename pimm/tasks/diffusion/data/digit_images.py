"""scikit-learn's handwritten digits as images."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from pimm.datasets.builder import DATASETS
from pimm.datasets.digits import load_digits


@DATASETS.register_module()
class DigitsImages(Dataset):
    """scikit-learn's handwritten digits. A sample has uint8 `image` (1, 8, 8) and `category`.

    `split` is "train" or "val". The classes take turns, so the first ten are the digits 0 to 9.
    """

    def __init__(self, split: str = "train") -> None:
        images, labels = map(np.asarray, load_digits(split))
        turn = np.array([np.count_nonzero(labels[:row] == label) for row, label in enumerate(labels)])
        order = np.lexsort((labels, turn))
        self.images = torch.from_numpy(np.rint(images[order, None] * (255 / 16)).astype(np.uint8))
        self.labels = torch.from_numpy(labels[order])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": self.images[index], "category": self.labels[index]}

    def __len__(self) -> int:
        return len(self.labels)
