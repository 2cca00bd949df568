"""Heun's second-order sampler, with classifier-free guidance: algorithm 1 of arXiv 2206.00364."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.protocol import Denoiser, DropsCondition, EmbedsGuidance, estimate_x0, sigma_range
from pimm.utils.errors import ConfigError

_RHO = 7


def sampling_sigmas(model: Denoiser, num_steps: int) -> list[float]:
    """The `num_steps + 1` noise levels from the model's largest down to its smallest."""
    low, high = (sigma ** (1 / _RHO) for sigma in sigma_range(model))
    return [(high + step / num_steps * (low - high)) ** _RHO for step in range(num_steps + 1)]


@torch.no_grad()
def heun_sample(model: Denoiser, noise: Tensor, condition: Any, guidance: float = 0.0, num_steps: int = 35) -> Tensor:
    """Turn unit Gaussian `noise` (B, ...) into samples of a denoising model.

    The estimate is D_cond + guidance * (D_cond - D_uncond), so 0 is the plain conditional model. The model gets its
    input in the dtype of `noise`, and the steps are summed in at least float32.
    """
    if num_steps < 1:
        raise ConfigError(f"num_steps={num_steps} must be at least 1.")
    conditions = _guided_conditions(model, condition, guidance)

    def estimate(x: Tensor, sigma: float) -> Tensor:
        sigmas = noise.new_full((len(x),), sigma)
        x0, *unconditional = (estimate_x0(model, x.to(noise.dtype), sigmas, one).to(x.dtype) for one in conditions)
        return x0 + guidance * (x0 - unconditional[0]) if unconditional else x0

    levels = sampling_sigmas(model, num_steps)
    x = noise.to(torch.promote_types(noise.dtype, torch.float32)) * levels[0]
    for sigma, lower in pairwise(levels):
        slope = (x - estimate(x, sigma)) / sigma
        euler = x + (lower - sigma) * slope
        next_slope = (euler - estimate(euler, lower)) / lower
        x = x + (lower - sigma) * (slope + next_slope) / 2
    return estimate(x, levels[-1])  # Euler's step from the smallest level to 0.


def _guided_conditions(model: Denoiser, condition: Any, guidance: float) -> list[Any]:
    """The condition and, where guidance takes a second pass, the unconditional one."""
    if not guidance:
        return [condition]
    if isinstance(model, EmbedsGuidance) and (embedded := model.embed_guidance(condition, guidance)) is not None:
        return [embedded]
    if not isinstance(model, DropsCondition):
        raise ConfigError(f"guidance={guidance} needs a drop_condition method on {type(model).__name__}.")
    return [condition, model.drop_condition(condition)]
