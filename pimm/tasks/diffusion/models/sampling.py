"""Heun's second-order sampler, with classifier-free guidance: algorithm 1 of arXiv 2206.00364."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.protocol import estimate_x0, sigma_range
from pimm.utils.errors import ConfigError

_RHO = 7


def sampling_sigmas(model: Any, num_steps: int) -> list[float]:
    """The `num_steps + 1` noise levels from the model's largest down to its smallest."""
    low, high = (sigma ** (1 / _RHO) for sigma in sigma_range(model))
    return [(high + step / num_steps * (low - high)) ** _RHO for step in range(num_steps + 1)]


@torch.no_grad()
def heun_sample(model: Any, noise: Tensor, condition: Any, guidance: float = 0.0, num_steps: int = 35) -> Tensor:
    """Turn unit Gaussian `noise` (B, ...) into samples of a denoising model.

    The estimate is D_cond + guidance * (D_cond - D_uncond), so 0 is the plain conditional model. The model gets its
    input in the dtype of `noise`, and the steps are summed in at least float32.
    """
    if num_steps < 1:
        raise ConfigError(f"num_steps={num_steps} must be at least 1.")
    if guidance and not hasattr(model, "drop_condition"):
        raise ConfigError(f"guidance={guidance} needs a drop_condition method on {type(model).__name__}.")
    dropped = model.drop_condition(condition) if guidance else None

    def estimate(x: Tensor, sigma: float) -> Tensor:
        inputs = x.to(noise.dtype), noise.new_full((len(x),), sigma)
        x0 = estimate_x0(model, *inputs, condition).to(x.dtype)
        return x0 + guidance * (x0 - estimate_x0(model, *inputs, dropped).to(x.dtype)) if guidance else x0

    levels = sampling_sigmas(model, num_steps)
    x = noise.to(torch.promote_types(noise.dtype, torch.float32)) * levels[0]
    for sigma, lower in pairwise(levels):
        slope = (x - estimate(x, sigma)) / sigma
        euler = x + (lower - sigma) * slope
        x = x + (lower - sigma) * (slope + (euler - estimate(euler, lower)) / lower) / 2
    return estimate(x, levels[-1])  # Euler's step from the smallest level to 0.
