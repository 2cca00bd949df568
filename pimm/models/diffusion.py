"""Denoising models: the protocol that hooks rely on, wrappers that fulfil it, a sampler and small networks."""

from pimm.tasks.diffusion.models.denoiser import PreconditionedDenoiser
from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.families.base import PIPELINE_FAMILIES, PipelineFamily
from pimm.tasks.diffusion.models.pretrained import DiffusersDenoiser
from pimm.tasks.diffusion.models.protocol import Denoising, is_denoising
from pimm.tasks.diffusion.models.sampling import heun_sample

__all__ = [
    "PIPELINE_FAMILIES",
    "Denoising",
    "DiffusersDenoiser",
    "PipelineFamily",
    "PreconditionedDenoiser",
    "SampleDraws",
    "heun_sample",
    "is_denoising",
]
