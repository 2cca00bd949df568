"""Stable Diffusion XL (arXiv 2307.01952): two text encoders, and the image's size as a further condition."""

import torch
from torch import Tensor, nn

from pimm.tasks.diffusion.models.draws import upload
from pimm.tasks.diffusion.models.families.base import Condition, Pipeline, Recipe
from pimm.tasks.diffusion.models.families.stable_diffusion import StableDiffusion
from pimm.tasks.diffusion.models.schedules import Schedule
from pimm.utils.errors import ConfigError


class StableDiffusionXL(StableDiffusion):
    """An image counts as uncropped and of its training size, which is also what the pipeline asks for by default."""

    text_encoders = ("text_encoder", "text_encoder_2")

    def __init__(self, pipeline: Pipeline, schedule: Schedule, recipe: Recipe | None = None) -> None:
        super().__init__(pipeline, schedule, recipe)
        if pipeline.vae.config.latents_mean is not None or pipeline.unet.config.time_cond_proj_dim is not None:
            raise ConfigError(
                "This SDXL pipeline has standardised latents or a distilled U-Net, which need another training "
                "recipe. Tune the base model, or add a PipelineFamily for it."
            )
        self.drops_text_to_zeros = pipeline.config.force_zeros_for_empty_prompt

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        text, _, pooled, _ = self.pipeline.encode_prompt(captions, device=device, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": text, "text_embeds": pooled}

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        height, width = (side * self.pipeline.vae_scale_factor for side in x.shape[-2:])
        # The original size, the corner of the crop, and the target size.
        sizes = torch.tensor([height, width, 0, 0, height, width], dtype=torch.float32)
        added = {"text_embeds": condition["text_embeds"], "time_ids": upload(sizes, x.device).expand(len(x), -1)}
        return network(x, timestep, condition["encoder_hidden_states"], added_cond_kwargs=added, return_dict=False)[0]
