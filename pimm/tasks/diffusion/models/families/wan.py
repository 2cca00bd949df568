"""Wan 2.1 and 2.2 from text, one of A14B's two experts, and the 5B model's first frame, which replaces a noisy one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.families.base import Condition, Pipeline, Recipe
from pimm.tasks.diffusion.models.families.video_latents import (
    VideoLatents,
    check_given_frames,
    give_frames,
    take_given_frames,
)
from pimm.tasks.diffusion.models.protocol import ClipRules, per_sample
from pimm.tasks.diffusion.models.schedules import FlowSchedule
from pimm.utils.errors import ConfigError

_EXPERTS = {"high": "transformer", "low": "transformer_2"}
_PROJECTIONS = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o", "add_k_proj": "k_img", "add_v_proj": "v_img"}


@dataclass(frozen=True)
class WanRecipe(Recipe):
    #: Which of two transformers trains: that for "high" noise, or that for "low" noise.
    expert: str | None = None
    #: For the 5B model: the chances of 0 and of 1 given frame. By default, what the pipeline's class does.
    given_frame_chances: Sequence[float] | None = None


class Wan(VideoLatents):
    recipe_type = WanRecipe
    self_attention = ("blocks.*.attn1",)
    original_names = {
        **{f"attn1.{name}": f"self_attn.{original}" for name, original in _PROJECTIONS.items()},
        **{f"attn2.{name}": f"cross_attn.{original}" for name, original in _PROJECTIONS.items()},
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
    }
    schedule: FlowSchedule
    given_frame_chances: tuple[float, ...] = (1.0,)

    def __init__(self, pipeline: Pipeline, schedule: FlowSchedule, recipe: Recipe | None = None) -> None:
        super().__init__(pipeline, schedule, recipe)
        if self.recipe.expert is not None:
            self.network = _EXPERTS[self.recipe.expert]
            (self.other_network,) = set(_EXPERTS.values()) - {self.network}
        if (chances := self.recipe.given_frame_chances) is not None:
            if not pipeline.config.expand_timesteps:
                raise ConfigError(
                    "recipe.given_frame_chances is for Wan 2.2 5B, which has expand_timesteps. Remove it."
                )
            check_given_frames(chances, validated=1, most=1)
            self.given_frame_chances = tuple(chances)

    @classmethod
    def trained_component(cls, recipe: WanRecipe, config: Mapping[str, Any]) -> str:
        if config.get("boundary_ratio") is None:
            if recipe.expert is not None:
                raise ConfigError(f"recipe.expert={recipe.expert!r}: this pipeline has one transformer. Remove it.")
            return cls.network
        if recipe.expert not in _EXPERTS:
            raise ConfigError(
                "This Wan pipeline has one transformer for high noise and one for low noise, and a run trains one. "
                f"Set model.recipe.expert to 'high' or 'low', not {recipe.expert!r}."
            )
        return _EXPERTS[recipe.expert]

    # The two experts.

    def _boundary(self) -> float:
        ratio = self.pipeline.config.boundary_ratio
        return ratio / (1 - ratio)

    def trained_sigmas(self) -> tuple[float, float]:
        low, high = super().trained_sigmas()
        if self.recipe.expert == "high":
            return self._boundary(), high
        if self.recipe.expert == "low":
            return low, 0.9999 * self._boundary()  # The boundary itself belongs to the other expert.
        return low, high

    def draw_sigma(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        if self.recipe.expert == "high":
            return self.schedule.draw_between(draws, self._boundary(), math.inf)
        if self.recipe.expert == "low":
            return self.schedule.draw_between(draws, 0, self._boundary())
        return super().draw_sigma(draws, shape)

    # A first frame by replacement.

    @property
    def replaces_first_frame(self) -> bool:
        return bool(self.pipeline.config.expand_timesteps) and self.given_frame_chances[0] < 1

    def clip_rules(self) -> ClipRules:
        return super().clip_rules()._replace(given_frames=int(self.replaces_first_frame))

    def given(self, x0: Tensor) -> Condition:
        return give_frames(x0, 1) if self.replaces_first_frame else {}

    def draw_given_frames(self, draws: SampleDraws) -> Tensor | None:
        return draws.choice("given frames", self.given_frame_chances) if self.replaces_first_frame else None

    def denoise(self, network: nn.Module, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        if not self.replaces_first_frame:
            return super().denoise(network, x, sigma, condition)
        clean, is_given, text = take_given_frames(condition)
        c_skip, c_out, c_in, timestep = self.schedule.scalings(per_sample(sigma, x))
        frame_timesteps = torch.where(is_given, 0, timestep).flatten(1)  # (B, T)
        tokens_per_frame = self.token_counts(x, text)[0] // x.shape[2]
        token_timesteps = frame_timesteps.repeat_interleave(tokens_per_frame, dim=1)
        output = self.predict(network, torch.where(is_given, clean, c_in * x), token_timesteps, text)
        return torch.where(is_given, clean, c_skip * x + c_out * output.float())
