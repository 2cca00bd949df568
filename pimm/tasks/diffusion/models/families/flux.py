"""Flux.1: a rectified-flow transformer on 2 × 2 patches of latents, which attend together with the text."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pimm.tasks.diffusion.models.families.base import Condition, Pipeline, pixel_size
from pimm.tasks.diffusion.models.families.stable_diffusion import ImageLatents
from pimm.tasks.diffusion.models.schedules import Schedule, schedule_of

_PATCH = 2
_T5_TOKENS = 512  # The pipeline's default.


class Flux(ImageLatents):
    """A network that was distilled to take the guidance as an input trains with 1, which stands for none."""

    network = "transformer"
    text_encoders = ("text_encoder", "text_encoder_2")
    self_attention = ("transformer_blocks.*.attn", "single_transformer_blocks.*.attn")

    @classmethod
    def read_schedule(cls, pipeline: Pipeline, shift: float | None) -> Schedule:
        return schedule_of(pipeline.scheduler, shift, _PATCH)

    def size_steps(self) -> tuple[int, int]:
        return 1, self.pipeline.vae_scale_factor * _PATCH

    def default_size(self) -> tuple[int, int] | None:
        return pixel_size(self.pipeline.default_sample_size, self.pipeline.vae_scale_factor)

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        text, pooled, _ = self.pipeline.encode_prompt(captions, device=device, max_sequence_length=_T5_TOKENS)
        return {"encoder_hidden_states": text, "pooled_projections": pooled}

    def caption_limit(self) -> tuple[Any, int] | None:
        return self.pipeline.tokenizer_2, _T5_TOKENS

    def given(self, x0: Tensor) -> Condition:
        if not self.pipeline.transformer.config.guidance_embeds:
            return {}
        return {"guidance": x0.new_ones(len(x0))}

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        patches = F.pixel_unshuffle(x, _PATCH)  # (B, 4C, rows, columns)
        rows, columns = patches.shape[-2:]
        axes = [torch.arange(size, device=x.device, dtype=torch.float32) for size in (1, rows, columns)]
        output = network(
            hidden_states=patches.flatten(2).transpose(1, 2),
            timestep=_as_the_pipeline_rounds(timestep) / 1000,
            img_ids=torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).view(-1, 3),
            txt_ids=x.new_zeros(condition["encoder_hidden_states"].shape[1], 3),
            **condition,
            return_dict=False,
        )[0]
        return F.pixel_shuffle(output.transpose(1, 2).unflatten(2, (rows, columns)), _PATCH)

    def token_counts(self, x: Tensor, condition: Condition) -> Sequence[int]:
        return [condition["encoder_hidden_states"].shape[1], x.shape[2:].numel() // _PATCH**2]

    def comfy_name(self, layer: str) -> str | None:
        return f"transformer.{layer}"


def _as_the_pipeline_rounds(timestep: Tensor) -> Tensor:
    """The network multiplies by 1,000 again in its own dtype. In bfloat16, an unrounded 759.7 would become 756."""
    device = timestep.device.type
    return timestep.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else timestep
