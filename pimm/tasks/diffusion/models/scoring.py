"""Predicts x0 at fixed noise levels from fixed noise, for metrics and pictures that can be compared between steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.draws import seeded_noise
from pimm.tasks.diffusion.models.protocol import Denoiser, estimate_x0
from pimm.utils.seeding import derive_seed, seed_at

_NOISE_SEED = derive_seed("fixed noise")


def fixed_noise(x0: Tensor, ids: Sequence[int]) -> Tensor:
    """Unit Gaussian noise like `x0`. Each sample's depends on its id alone: not on the batch, device, step or run."""
    return seeded_noise(x0, [seed_at(_NOISE_SEED, sample_id) for sample_id in ids])


def predict_x0(
    model: Denoiser, x0: Tensor, condition: Any, ids: Sequence[int], sigmas: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each noise level: the prediction, and each sample's mean squared error (B,).

    The model gets its input in the dtype of `x0`. Noise is added, and errors are taken, in at least float32.
    """
    target = x0.to(torch.promote_types(x0.dtype, torch.float32))
    noise = fixed_noise(x0, ids)
    for sigma in sigmas:
        noisy = torch.add(target, noise, alpha=sigma).to(x0.dtype)
        prediction = estimate_x0(model, noisy, x0.new_full((len(x0),), sigma), condition)
        if prediction.shape != x0.shape:
            raise ValueError(f"denoise returned shape {tuple(prediction.shape)} for x of shape {tuple(x0.shape)}.")
        yield prediction, (prediction - target).square().reshape(len(x0), -1).mean(dim=1)
