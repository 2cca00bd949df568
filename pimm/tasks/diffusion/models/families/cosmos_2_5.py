"""Cosmos Predict2.5, trained by the recipe of NVIDIA's released configs: one model from text, an image or a clip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.families.base import Pipeline, Recipe
from pimm.tasks.diffusion.models.families.cosmos import CosmosVideo
from pimm.tasks.diffusion.models.families.video_latents import TEXT_TOKENS
from pimm.tasks.diffusion.models.schedules import FlowSchedule, Schedule

_SHIFT = 5.0
_TIMESTEPS = 1000
_LEAST_HIGH_SIGMA = 49.0  # t = 0.98
_SYSTEM_PROMPT = "You are a helpful assistant who will provide prompts to an image generator."  # The pipeline's.


@dataclass(frozen=True)
class Predict25Recipe(Recipe):
    #: The chances of 0, 1 and 2 given latent frames in training, and their number in validation and the grids.
    given_frame_chances: Sequence[float] = (0.5, 0.25, 0.25)
    val_given_frames: int = 1
    #: The time t of given frames. The pre-trained 2B weights need -1, which stands for that of the other frames.
    conditional_frame_timestep: float = 1e-4
    #: The share of samples whose timestep is drawn from those with t of 0.98 or more. The 14B model has 0.05.
    high_sigma_ratio: float = 0.0


class CosmosPredict25(CosmosVideo):
    recipe_type = Predict25Recipe
    loss_scale = 1.0
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")

    @classmethod
    def read_schedule(cls, pipeline: Pipeline, shift: float | None) -> Schedule:
        return FlowSchedule(shift or _SHIFT, time_scale=1.0)

    def caption_limit(self) -> tuple[Any, int] | None:
        tokenizer = self.pipeline.tokenizer
        turns = {"system": _SYSTEM_PROMPT, "user": ""}
        chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns.items()]
        template = tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
        return tokenizer, TEXT_TOKENS - len(template)

    def given_frames_time(self) -> float | None:
        time = self.recipe.conditional_frame_timestep
        return time if time >= 0 else None

    def draw_sigma(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        """From a table of 1,000 timesteps, which are evenly spaced before the shift."""
        shift = self.schedule.shift
        first_high = _LEAST_HIGH_SIGMA / (shift + _LEAST_HIGH_SIGMA)
        high_time = first_high + (1 - first_high) * draws.uniform("high noise level")
        is_high = draws.uniform("high noise") < self.recipe.high_sigma_ratio
        time = torch.where(is_high, high_time, draws.normal("noise level").sigmoid())
        timestep = (time * _TIMESTEPS).ceil().clamp(1, _TIMESTEPS - 1)
        return shift * timestep / (_TIMESTEPS - timestep)

    def pipeline_arguments(self) -> Mapping[str, Any]:
        return {"conditional_frame_timestep": self.recipe.conditional_frame_timestep}
