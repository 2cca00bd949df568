"""scikit-learn's handwritten digits as point clouds."""

from typing import Any

import numpy as np
import torch

from pimm.datasets.builder import DATASETS
from pimm.datasets.digits import load_digits


@DATASETS.register_module()
class DigitsPointCloud(torch.utils.data.Dataset[dict[str, Any]]):
    """Each digit of a `split` as a cloud of its inked pixels.

    `jitter` is the deviation of noise on `coord`, which spans -1 to 1.
    """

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
