"""Cosmos Predict2, trained by the recipe of NVIDIA's released configs, and what Predict2.5 shares with it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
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
from pimm.tasks.diffusion.models.schedules import FlowSchedule, Schedule
from pimm.utils.errors import ConfigError, import_extra

_PROJECTIONS = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out.0": "output_proj"}
_HIGH_SIGMAS = (200.0, 100_000.0)
_SIGMA_CONDITIONING = 1e-4
#: The pipeline stretches positions in time by 24 / fps. Cosmos trained without that, which equals 24.
_UNSTRETCHED_FPS = 24


class Cosmos(VideoLatents):
    """Predict2 from text to an image, and the base of the video families."""

    condition_dropout = 0.2
    drops_text_to_zeros = True
    loss_scale = 10.0
    self_attention = ("transformer_blocks.*.attn1",)
    original_names = {
        **{f"attn1.{name}": f"self_attn.{original}" for name, original in _PROJECTIONS.items()},
        **{f"attn2.{name}": f"cross_attn.{original}" for name, original in _PROJECTIONS.items()},
        "ff.net.0.proj": "mlp.layer1",
        "ff.net.2": "mlp.layer2",
    }
    schedule: FlowSchedule

    @classmethod
    def load(cls, pretrained: str, **options: Any) -> Pipeline:
        # The constructor would download the guardrail models, which only the pipeline's `__call__` uses. Without
        # them that refuses to run, and an exported pipeline loads them as the original does.
        pipeline = super().load(pretrained, safety_checker=nn.Module(), **options)
        pipeline.register_modules(safety_checker=None)
        if pipeline.transformer.config.concat_padding_mask and find_spec("torchvision") is None:
            raise ConfigError("diffusers runs this transformer with torchvision. Run: pip install torchvision")
        return pipeline

    @classmethod
    def read_schedule(cls, pipeline: Pipeline, shift: float | None) -> Schedule:
        """The pipelines scale by t themselves, and use their scheduler only to space σ."""
        return FlowSchedule(shift or 1.0, time_scale=1.0)

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        padding_mask = x.new_zeros(1, 1, *x.shape[-2:])
        return super().predict(network, x, timestep, {**condition, "padding_mask": padding_mask})

    def context_plan(self, network: nn.Module) -> Mapping[str, Any]:
        """diffusers has none for this transformer."""
        plans = import_extra("diffusers.models._modeling_parallel", "diffusion")
        tokens = plans.ContextParallelInput(split_dim=1, expected_dims=3)
        positions = plans.ContextParallelInput(split_dim=0, expected_dims=2, split_output=True)
        timesteps = {"embedded_timestep": tokens, "temb": tokens}  # They have tokens where each frame has its time.
        return {
            "rope": {0: positions, 1: positions},
            "transformer_blocks.0": {"hidden_states": tokens},
            "transformer_blocks.*": {**timesteps, "extra_pos_emb": tokens},
            "norm_out": timesteps,
            "proj_out": plans.ContextParallelOutput(gather_dim=1, expected_dims=3),
        }


class CosmosVideo(Cosmos):
    """Continues the first latent frames of a clip. The network sees those clean, and they add no loss."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, recipe: Recipe | None = None) -> None:
        super().__init__(pipeline, schedule, recipe)
        check_given_frames(self.recipe.given_frame_chances, self.recipe.val_given_frames, most=2)
        if not 0 <= self.recipe.high_sigma_ratio <= 1:
            raise ConfigError(f"recipe.high_sigma_ratio={self.recipe.high_sigma_ratio} must lie between 0 and 1.")

    def given_frames_time(self) -> float | None:
        """The time t of given frames. None is that of the other frames."""
        raise NotImplementedError

    def clip_rules(self) -> ClipRules:
        given_frames = self.pixel_frames(self.recipe.val_given_frames)
        needs_first_frame = self.recipe.given_frame_chances[0] == 0
        return super().clip_rules()._replace(given_frames=given_frames, needs_first_frame=needs_first_frame)

    def given(self, x0: Tensor) -> Condition:
        return give_frames(x0, self.recipe.val_given_frames)

    def draw_given_frames(self, draws: SampleDraws) -> Tensor | None:
        return draws.choice("given frames", tuple(self.recipe.given_frame_chances))

    def denoise(self, network: nn.Module, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        clean, is_given, arguments = take_given_frames(condition)
        c_skip, c_out, c_in, time = self.schedule.scalings(per_sample(sigma, x))
        given_time = self.given_frames_time()
        timestep = time.flatten() if given_time is None else torch.where(is_given, given_time, time)
        arguments["condition_mask"] = is_given.expand_as(x[:, :1]).to(x.dtype)
        output = self.predict(network, torch.where(is_given, clean, c_in * x), timestep, arguments)
        return torch.where(is_given, clean, c_skip * x + c_out * output.float())


@dataclass(frozen=True)
class Predict2Recipe(Recipe):
    #: The chances of 0, 1 and 2 given latent frames in training, and their number in validation and the grids.
    given_frame_chances: Sequence[float] = (0.0, 0.5, 0.5)
    val_given_frames: int = 1
    #: The latent frames that the model was made for: 24 at 16 fps, 16 at 10 fps. Its root multiplies a video's σ.
    state_t: int = 24
    #: The share of videos whose σ is log-uniform from 200 to 100,000.
    high_sigma_ratio: float = 0.05
    #: What the transformer is told, which need not be the rate of the clips.
    fps: int = _UNSTRETCHED_FPS


class CosmosPredict2Video(CosmosVideo):
    recipe_type = Predict2Recipe

    def given_frames_time(self) -> float | None:
        return _SIGMA_CONDITIONING / (1 + _SIGMA_CONDITIONING)

    def draw_sigma(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        sigma = super().draw_sigma(draws, shape)
        if shape[2] == 1:
            return sigma
        low, high = _HIGH_SIGMAS
        high_sigma = low * (high / low) ** draws.uniform("high noise level")
        is_high = draws.uniform("high noise") < self.recipe.high_sigma_ratio
        return torch.where(is_high, high_sigma, math.sqrt(self.recipe.state_t) * sigma)

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        return super().predict(network, x, timestep, {**condition, "fps": self.recipe.fps})

    def pipeline_arguments(self) -> Mapping[str, Any]:
        return {"fps": self.recipe.fps}
