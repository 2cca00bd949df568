"""A dataset returns dicts. They are stacked into a batch or, if they have an `offset` key, concatenated."""

import math

import torch

from pimm import DATASETS


@DATASETS.register_module()
class MySpirals(torch.utils.data.Dataset):
    """Points on the arms of a spiral. The class is the arm."""

    def __init__(self, arms: int, size: int, seed: int, jitter: float = 0.0) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.categories = torch.arange(size) % arms
        radius = 0.1 + 2 * torch.rand(size, generator=generator)
        angle = 2 * math.pi * self.categories / arms + 3 * radius + 0.35 * torch.randn(size, generator=generator)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        self.jitter = jitter

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        # Augment with the global generators: pimm seeds them for each sample, so the run repeats and resumes exactly.
        return {"point": self.points[index] + self.jitter * torch.randn(2), "category": self.categories[index]}
