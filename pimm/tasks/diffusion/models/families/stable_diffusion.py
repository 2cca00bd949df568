"""Stable Diffusion 1 and 2, and the image latents that the later models share with them."""

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.families.base import Condition, PipelineFamily, pixel_size


class ImageLatents(PipelineFamily):
    """A network on the latents of an `AutoencoderKL`, shifted and scaled as its config says."""

    vae = "vae"

    def size_steps(self) -> tuple[int, int]:
        return 1, self.pipeline.vae_scale_factor

    def default_size(self) -> tuple[int, int] | None:
        config = getattr(self.pipeline, self.network).config
        return pixel_size(config.sample_size, self.pipeline.vae_scale_factor)

    def encode(self, pixels: Tensor) -> Tensor:
        vae = self.pipeline.vae
        latents = vae.encode(pixels).latent_dist.mode()
        return (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor

    def decode(self, x0: Tensor) -> Tensor:
        vae = self.pipeline.vae
        return vae.decode(x0 / vae.config.scaling_factor + (vae.config.shift_factor or 0)).sample


class StableDiffusion(ImageLatents):
    text_encoders: tuple[str, ...] = ("text_encoder",)

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        embeddings, _ = self.pipeline.encode_prompt(captions, device, 1, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": embeddings}

    def comfy_name(self, layer: str) -> str | None:
        return "lora_unet_" + layer.replace(".", "_")
