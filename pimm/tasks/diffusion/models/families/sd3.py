"""Stable Diffusion 3 and 3.5 (arXiv 2403.03206): a rectified-flow transformer with two CLIP encoders and T5."""

from typing import Any

import torch

from pimm.tasks.diffusion.models.families.base import Condition, Pipeline
from pimm.tasks.diffusion.models.families.stable_diffusion import ImageLatents
from pimm.tasks.diffusion.models.schedules import Schedule, schedule_of

_T5_TOKENS = 256  # The pipeline's default.


class StableDiffusion3(ImageLatents):
    network = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")

    @classmethod
    def read_schedule(cls, pipeline: Pipeline, shift: float | None) -> Schedule:
        return schedule_of(pipeline.scheduler, shift, pipeline.patch_size)

    def size_steps(self) -> tuple[int, int]:
        return 1, self.pipeline.vae_scale_factor * self.pipeline.patch_size

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        text, _, pooled, _ = self.pipeline.encode_prompt(
            captions, None, None, device, do_classifier_free_guidance=False, max_sequence_length=_T5_TOKENS
        )
        return {"encoder_hidden_states": text, "pooled_projections": pooled}

    def caption_limit(self) -> tuple[Any, int] | None:
        if self.pipeline.text_encoder_3 is None:
            return super().caption_limit()
        return self.pipeline.tokenizer_3, _T5_TOKENS

    def comfy_name(self, layer: str) -> str | None:
        return f"transformer.{layer}"
