"""Denoising models: the protocol that hooks rely on, a wrapper that fulfils it, a sampler and small networks."""

from pimm.models.diffusion.denoiser import PreconditionedDenoiser
from pimm.models.diffusion.protocol import Denoising, is_denoising
from pimm.models.diffusion.sampling import heun_sample

__all__ = ["Denoising", "PreconditionedDenoiser", "heun_sample", "is_denoising"]
