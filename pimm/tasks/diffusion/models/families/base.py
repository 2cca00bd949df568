"""The base of all pipeline families, and the registry for those that users add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.diffusion.models.draws import SampleDraws
from pimm.tasks.diffusion.models.protocol import ClipRules, per_sample
from pimm.tasks.diffusion.models.schedules import Schedule, schedule_of
from pimm.utils.errors import import_extra
from pimm.utils.registry import Registry

#: Users' families, by the class name of their pipeline. They take precedence over pimm's.
PIPELINE_FAMILIES = Registry("pipeline families")

Condition = Mapping[str, Tensor]
Pipeline = Any  # diffusers is an extra, and its pipelines have no static members.


@dataclass(frozen=True)
class Recipe:
    """The settings of `model.recipe`. A family that has any declares them in a subclass."""


class PipelineFamily:
    """Adapts a pipeline to `DiffusersDenoiser`. As it stands, it fits an unconditional U-Net on pixels.

    The encoding methods are called without gradients, once the components that they use are on the device.
    """

    #: The component that trains.
    network = "unet"
    #: A frozen second network, which serves the noise levels outside `trained_sigmas`.
    other_network: str | None = None
    #: The components that `encode_text`, `encode` and `encode_given` use.
    text_encoders: Sequence[str] = ()
    vae: str | None = None
    image_encoders: Sequence[str] = ()
    #: Whether `encode` takes clips (B, 3, T, H, W) rather than images (B, 3, H, W).
    is_video = False
    lora_targets: Sequence[str] = ("to_q", "to_k", "to_v", "to_out.0")
    recipe_type: type[Recipe] = Recipe
    #: The usual chance that a caption is dropped, and whether zeros then take its place or the empty caption does.
    condition_dropout = 0.1
    drops_text_to_zeros = False
    loss_scale = 1.0
    #: For context parallelism: patterns for the names of the network's self-attention layers.
    self_attention: Sequence[str] = ()

    def __init__(self, pipeline: Pipeline, schedule: Schedule, recipe: Recipe | None = None) -> None:
        self.pipeline = pipeline
        self.schedule = schedule
        self.recipe: Any = recipe or self.recipe_type()

    # Loading.

    @classmethod
    def trained_component(cls, recipe: Any, config: Mapping[str, Any]) -> str:
        """The name of the network that trains, given the content of `model_index.json`."""
        return cls.network

    @classmethod
    def load(cls, pretrained: str, **options: Any) -> Pipeline:
        return import_extra("diffusers", "diffusion").DiffusionPipeline.from_pretrained(pretrained, **options)

    @classmethod
    def read_schedule(cls, pipeline: Pipeline, shift: float | None) -> Schedule:
        return schedule_of(pipeline.scheduler, shift)

    # Sizes.

    def size_steps(self) -> tuple[int, int]:
        """The frames of a clip are 1 plus a multiple of the first. Height and width are multiples of the second."""
        return 1, 1

    def default_size(self) -> tuple[int, int] | None:
        """The height and width in pixels that the pipeline generates."""
        return None

    def clip_rules(self) -> ClipRules:
        frame_step, side_step = self.size_steps()
        return ClipRules(frame_step, side_step, takes_video=self.is_video)

    # Encoding.

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        """Keyword arguments of the network, each (B, ...) and of one shape whatever the captions are."""
        return {}

    def caption_limit(self) -> tuple[Any, int] | None:
        """The tokenizer of the text encoder that reads the most of a caption, and how many tokens it reads."""
        tokenizer = self.pipeline.components.get("tokenizer")
        return None if tokenizer is None else (tokenizer, tokenizer.model_max_length)

    def encode(self, pixels: Tensor) -> Tensor:
        """From pixels within -1 and 1 to the latents that the network denoises."""
        return pixels

    def decode(self, x0: Tensor) -> Tensor:
        return x0

    def encode_given(self, pixels: Tensor) -> Condition:
        """What the network is shown of the pixels and cannot be cut from their latents. It joins the condition."""
        return {}

    def given(self, x0: Tensor) -> Condition:
        """What the network is shown of the clean latents, such as a first frame. It joins the condition."""
        return {}

    # Training.

    def trained_sigmas(self) -> tuple[float, float]:
        """The range of noise levels that `network` serves."""
        return self.schedule.sigma_min, self.schedule.sigma_max

    def draw_sigma(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        """A noise level for each sample of latents with this shape, on the host."""
        return self.schedule.draw(draws, shape)

    def draw_given_frames(self, draws: SampleDraws) -> Tensor | None:
        """How many latent frames of each clip are given in training, on the host. None where that does not vary."""
        return None

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        """The network's output in the shape of `x`. `timestep` is (B,)."""
        return network(x, timestep=timestep, **condition, return_dict=False)[0]

    def denoise(self, network: nn.Module, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        """The estimate of x0 from x = x0 + σ·ε."""
        c_skip, c_out, c_in, timestep = self.schedule.scalings(per_sample(sigma, x))
        output = self.predict(network, c_in * x, timestep.flatten(), condition)
        return c_skip * x + c_out * output.float()

    # Context parallelism.

    def context_plan(self, network: nn.Module) -> Mapping[str, Any]:
        """Where the network's tokens are split and gathered, in the form of diffusers' plans."""
        return network._cp_plan  # type: ignore[return-value]

    def token_counts(self, x: Tensor, condition: Condition) -> Sequence[int]:
        """The length of each sequence that the plan splits and that self-attention joins."""
        patch = getattr(self.pipeline, self.network).config.patch_size
        return [x.shape[2:].numel() // torch.Size(patch).numel()]

    # Results.

    def comfy_name(self, layer: str) -> str | None:
        """The name under which ComfyUI looks for the LoRA of a layer, or None if it has none."""
        return None

    def pipeline_arguments(self) -> Mapping[str, Any]:
        """The arguments with which a call of the pipeline samples as the run does."""
        return {}


def pixel_size(sample_size: int | Sequence[int] | None, factor: int = 1) -> tuple[int, int] | None:
    """A network's `sample_size` as height and width, times the VAE's `factor`."""
    if sample_size is None:
        return None
    if isinstance(sample_size, int):
        return sample_size * factor, sample_size * factor
    return sample_size[0] * factor, sample_size[1] * factor
