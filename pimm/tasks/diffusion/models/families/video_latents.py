"""What Wan and Cosmos share: Wan's causal VAE, 512 tokens of text, and clips whose first frames may be given."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.draws import upload
from pimm.tasks.diffusion.models.families.base import Condition, PipelineFamily
from pimm.tasks.diffusion.models.protocol import GIVEN_FRAMES, per_sample
from pimm.utils.errors import ConfigError

#: As in the pipelines' `__call__`. Wan's `encode_prompt` alone has another default.
TEXT_TOKENS = 512
_CLEAN = "clean_latents"


class VideoLatents(PipelineFamily):
    """A transformer on the latents of Wan's VAE, which are standardised per channel."""

    network = "transformer"
    text_encoders = ("text_encoder",)
    vae = "vae"
    is_video = True
    #: For ComfyUI: the original name of each layer of a block, by its name in diffusers.
    original_names: Mapping[str, str] = {}

    def size_steps(self) -> tuple[int, int]:
        frames, side, _ = getattr(self.pipeline, self.network).config.patch_size
        return self.pipeline.vae_scale_factor_temporal * frames, self.pipeline.vae_scale_factor_spatial * side

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        embeddings, _ = self.pipeline.encode_prompt(
            captions, do_classifier_free_guidance=False, max_sequence_length=TEXT_TOKENS, device=device
        )
        return {"encoder_hidden_states": embeddings}

    def caption_limit(self) -> tuple[Any, int] | None:
        return self.pipeline.tokenizer, TEXT_TOKENS

    def _mean_and_std(self, device: torch.device) -> tuple[Tensor, Tensor]:
        config = self.pipeline.vae.config
        statistics = torch.tensor([config.latents_mean, config.latents_std], dtype=torch.float32)
        mean, std = upload(statistics, device).view(2, -1, 1, 1, 1)
        return mean, std

    def encode(self, pixels: Tensor) -> Tensor:
        latents = self.pipeline.vae.encode(pixels).latent_dist.mode()
        mean, std = self._mean_and_std(latents.device)
        return (latents - mean) / std

    def decode(self, x0: Tensor) -> Tensor:
        mean, std = self._mean_and_std(x0.device)
        return self.pipeline.vae.decode(x0 * std + mean).sample

    def comfy_name(self, layer: str) -> str | None:
        match = re.fullmatch(r"(?:transformer_)?blocks\.(\d+)\.(.+)", layer)
        if match is None or match[2] not in self.original_names:
            return None
        return f"diffusion_model.blocks.{match[1]}.{self.original_names[match[2]]}"

    def pixel_frames(self, latent_frames: int) -> int:
        """How many frames of a clip make its first `latent_frames`."""
        return max(1 + (latent_frames - 1) * self.pipeline.vae_scale_factor_temporal, 0)


def give_frames(x0: Tensor, count: int) -> Condition:
    """The condition in which the first `count` latent frames are given. The VAE is causal, so they can be cut off."""
    return {_CLEAN: x0, GIVEN_FRAMES: torch.full((len(x0),), count, device=x0.device)}


def take_given_frames(condition: Condition) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The clean latents, the mask (B, 1, T, 1, 1) of their given frames, and the rest of the condition.

    A clip's last frame is never given, so an image has none.
    """
    rest = dict(condition)
    clean = rest.pop(_CLEAN)
    frames = clean.shape[2]
    counts = rest.pop(GIVEN_FRAMES).clamp(max=frames - 1)
    positions = torch.arange(frames, device=clean.device).view(1, 1, -1, 1, 1)
    return clean, positions < per_sample(counts, clean), rest


def check_given_frames(chances: Sequence[float], validated: int, most: int) -> None:
    """Refuse a recipe's `given_frame_chances` and `val_given_frames` where the pipeline takes `most` at most."""
    if not 0 < len(chances) <= most + 1 or min(chances) < 0 or abs(sum(chances) - 1) > 1e-6:
        raise ConfigError(
            f"recipe.given_frame_chances={list(chances)} must be the chances of 0 to {most} given latent frames, "
            "which add up to 1."
        )
    if not 0 <= validated <= most:
        raise ConfigError(f"recipe.val_given_frames={validated} must lie between 0 and {most}.")
