"""Denoising models: the protocol that hooks rely on, wrappers that fulfil it, a sampler and small networks."""

from pimm.models.diffusion.denoiser import PreconditionedDenoiser
from pimm.models.diffusion.families import PIPELINE_FAMILIES, PipelineFamily
from pimm.models.diffusion.pretrained import DiffusersDenoiser
from pimm.models.diffusion.protocol import Denoising, is_denoising
from pimm.models.diffusion.sampling import heun_sample

__all__ = [
    "PIPELINE_FAMILIES",
    "Denoising",
    "DiffusersDenoiser",
    "PipelineFamily",
    "PreconditionedDenoiser",
    "heun_sample",
    "is_denoising",
]
