"""Predicts x0 at fixed noise levels from fixed noise, for figures and pictures that can be compared between steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.protocol import estimate_x0
from pimm.utils.seeding import derive_seed, seed_at

_NOISE_SEED = derive_seed("fixed noise")


def fixed_noise(x0: Tensor, ids: Sequence[int]) -> Tensor:
    """Unit Gaussian noise like `x0`. Each sample's depends on its id alone: not on the batch, device, step or run."""
    noise, generator = torch.empty(x0.shape, dtype=torch.float32), torch.Generator()
    for row, sample_id in zip(noise, ids, strict=True):
        row.normal_(generator=generator.manual_seed(seed_at(_NOISE_SEED, sample_id)))
    return noise.to(x0.device)


def predict_x0(
    model: Any, x0: Tensor, condition: Any, ids: Sequence[int], sigmas: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each noise level: the prediction, and each sample's mean squared error (B,).

    The model gets its input in the dtype of `x0`. Noise is added, and errors are taken, in at least float32.
    """
    wide = x0.to(torch.promote_types(x0.dtype, torch.float32))
    noise = fixed_noise(x0, ids)
    for sigma in sigmas:
        noisy = torch.add(wide, noise, alpha=sigma).to(x0.dtype)
        prediction = estimate_x0(model, noisy, x0.new_full((len(x0),), sigma), condition)
        if prediction.shape != x0.shape:
            raise ValueError(f"denoise returned shape {tuple(prediction.shape)} for x of shape {tuple(x0.shape)}.")
        yield prediction, (prediction - wide).square().reshape(len(x0), -1).mean(dim=1)


def model_dtype(model: torch.nn.Module) -> torch.dtype:
    """The dtype of the first floating parameter that trains, else of the first of all."""
    floating = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    return next((own.dtype for own in floating if own.requires_grad), floating[0].dtype if floating else torch.float32)
