"""The random numbers of a training step, drawn for each sample from its own seed.

A sample therefore gets the same noise, noise level and dropout however its batch is split, and on any device.
"""

import torch
from torch import Tensor

from pimm.utils.sample_seeds import sample_seeds
from pimm.utils.seeding import derive_seed

_RESOLUTION = 2**52


class SampleDraws:
    """Draws for the `count` samples of the running micro-batch. Each `purpose` has independent numbers.

    The numbers are float64 tensors (B,) on the host, so working with them launches nothing on the device.
    """

    def __init__(self, count: int) -> None:
        self.seeds = sample_seeds(count)

    def uniform(self, purpose: str) -> Tensor:
        """Strictly between 0 and 1."""
        integers = [derive_seed(seed, purpose) % _RESOLUTION for seed in self.seeds]
        return (torch.tensor(integers, dtype=torch.float64) + 0.5) / _RESOLUTION

    def normal(self, purpose: str) -> Tensor:
        return torch.special.ndtri(self.uniform(purpose))

    def choice(self, purpose: str, chances: tuple[float, ...]) -> Tensor:
        """The integer i with the probability `chances[i]`."""
        bounds = torch.tensor(chances, dtype=torch.float64).cumsum(0)
        return torch.searchsorted(bounds / bounds[-1], self.uniform(purpose))

    def noise(self, like: Tensor) -> Tensor:
        """Unit Gaussian noise with the shape and the device of `like`."""
        return seeded_noise(like, self.seeds)


def seeded_noise(like: Tensor, seeds: list[int]) -> Tensor:
    """Unit Gaussian noise in float32, with the shape and the device of `like`. Row i depends on `seeds[i]` alone."""
    noise = torch.empty(like.shape, dtype=torch.float32)
    generator = torch.Generator()
    for row, seed in zip(noise, seeds, strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return upload(noise, like.device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`, without waiting for the work that is queued there."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
