"""What is particular to each family of diffusers pipelines. A family is registered under its pipelines' class names."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.diffusion.models.protocol import per_sample
from pimm.tasks.diffusion.models.schedules import FlowSchedule, Schedule, schedule_of
from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.registry import Registry

PIPELINE_FAMILIES = Registry("pipeline families")

Condition = Mapping[str, Tensor]


class PipelineFamily:
    """Adapts a pipeline to `DiffusersDenoiser`. As it stands, it fits an unconditional U-Net on pixels.

    The encoding methods are called without gradients, once the components that they use are on the device.
    """

    #: The component that trains, and those that `encode_text` and `encode` use, if any.
    network = "unet"
    text_encoders: Sequence[str] = ()
    vae: str | None = None
    #: Whether `encode` takes clips (B, 3, T, H, W) rather than images (B, 3, H, W).
    is_video = False
    lora_targets: Sequence[str] = ("to_q", "to_k", "to_v", "to_out.0")

    def __init__(self, pipeline: Any, schedule: Schedule) -> None:
        self.pipeline, self.schedule = pipeline, schedule

    @classmethod
    def load(cls, pretrained: str, **options: Any) -> Any:
        return import_extra("diffusers", "diffusion").DiffusionPipeline.from_pretrained(pretrained, **options)

    @classmethod
    def read_schedule(cls, pipeline: Any, shift: float | None) -> Schedule:
        return schedule_of(pipeline.scheduler, shift)

    def size_steps(self) -> tuple[int, int]:
        """The frames of a clip are 1 plus a multiple of the first. Height and width are multiples of the second."""
        return 1, 1

    def default_size(self) -> tuple[int, int] | None:
        """The height and width in pixels that the pipeline generates."""
        return None

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        """Keyword arguments of the network, each (B, ...) and of one shape whatever the captions are."""
        return {}

    def encode(self, pixels: Tensor) -> Tensor:
        """From pixels within -1 and 1 to the latents that the network denoises."""
        return pixels

    def decode(self, x0: Tensor) -> Tensor:
        return x0

    def given(self, x0: Tensor) -> Condition:
        """What the network is shown of the clean latents, such as a first frame. It joins the condition."""
        return {}

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        """The network's output in the shape of `x`. `timestep` is (B,)."""
        return network(x, timestep=timestep, **condition, return_dict=False)[0]

    def denoise(self, network: nn.Module, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        c_skip, c_out, c_in, timestep = self.schedule.scalings(per_sample(sigma, x))
        return c_skip * x + c_out * self.predict(network, c_in * x, timestep.flatten(), condition).float()


def _pair(size: Any, factor: int = 1) -> tuple[int, int] | None:
    if size is None:
        return None
    height, width = (size, size) if isinstance(size, int) else size
    return height * factor, width * factor


@PIPELINE_FAMILIES.register_module(["DDPMPipeline", "DDIMPipeline"])
class UnconditionalUNet(PipelineFamily):
    def size_steps(self) -> tuple[int, int]:
        return 1, 2 ** (len(self.pipeline.unet.config.block_out_channels) - 1)

    def default_size(self) -> tuple[int, int] | None:
        return _pair(self.pipeline.unet.config.sample_size)

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        if self.pipeline.unet.config.time_embedding_type == "learned":
            timestep = timestep.round().long()
        return super().predict(network, x, timestep, condition)[:, : x.shape[1]]  # A learned variance may follow.


@PIPELINE_FAMILIES.register_module("StableDiffusionPipeline")
class StableDiffusion(PipelineFamily):
    text_encoders, vae = ("text_encoder",), "vae"

    def size_steps(self) -> tuple[int, int]:
        return 1, self.pipeline.vae_scale_factor

    def default_size(self) -> tuple[int, int] | None:
        return _pair(self.pipeline.unet.config.sample_size, self.pipeline.vae_scale_factor)

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        return {"encoder_hidden_states": self.pipeline.encode_prompt(captions, device, 1, False)[0]}

    def encode(self, pixels: Tensor) -> Tensor:
        vae = self.pipeline.vae
        return vae.encode(pixels).latent_dist.mode() * vae.config.scaling_factor

    def decode(self, x0: Tensor) -> Tensor:
        vae = self.pipeline.vae
        return vae.decode(x0 / vae.config.scaling_factor).sample


class WanLatents(PipelineFamily):
    """A transformer on the latents of Wan's VAE, which are standardised per channel, with T5 text embeddings."""

    network, text_encoders, vae, is_video = "transformer", ("text_encoder",), "vae", True
    #: As in the pipelines' `__call__`. Wan's `encode_prompt` alone has another default.
    max_sequence_length = 512

    def size_steps(self) -> tuple[int, int]:
        pipeline = self.pipeline
        frames, side, _ = pipeline.transformer.config.patch_size
        return pipeline.vae_scale_factor_temporal * frames, pipeline.vae_scale_factor_spatial * side

    def encode_text(self, captions: list[str], device: torch.device) -> Condition:
        embeddings, _ = self.pipeline.encode_prompt(
            captions, do_classifier_free_guidance=False, max_sequence_length=self.max_sequence_length, device=device
        )
        return {"encoder_hidden_states": embeddings}

    def _mean_and_std(self, like: Tensor) -> tuple[Tensor, Tensor]:
        config = self.pipeline.vae.config
        mean, std = like.new_tensor([config.latents_mean, config.latents_std]).view(2, -1, 1, 1, 1)
        return mean, std

    def encode(self, pixels: Tensor) -> Tensor:
        latents = self.pipeline.vae.encode(pixels).latent_dist.mode()
        mean, std = self._mean_and_std(latents)
        return (latents - mean) / std

    def decode(self, x0: Tensor) -> Tensor:
        mean, std = self._mean_and_std(x0)
        return self.pipeline.vae.decode(x0 * std + mean).sample


@PIPELINE_FAMILIES.register_module("WanPipeline")
class Wan(WanLatents):
    @classmethod
    def load(cls, pretrained: str, **options: Any) -> Any:
        pipeline = super().load(pretrained, **options)
        if pipeline.transformer_2 is not None:
            raise ConfigError("This Wan pipeline has two transformers, for high and low noise. pimm trains only one.")
        return pipeline


@PIPELINE_FAMILIES.register_module("Cosmos2TextToImagePipeline")
class CosmosPredict2(WanLatents):
    @classmethod
    def load(cls, pretrained: str, **options: Any) -> Any:
        # The constructor would download the guardrail models, which only the pipeline's own `__call__` uses. Without
        # them that refuses to run, and an exported pipeline loads them as the original does.
        pipeline = super().load(pretrained, safety_checker=nn.Module(), **options)
        pipeline.register_modules(safety_checker=None)
        if pipeline.transformer.config.concat_padding_mask and find_spec("torchvision") is None:
            raise ConfigError("diffusers runs this transformer with torchvision. Run: pip install torchvision")
        return pipeline

    @classmethod
    def read_schedule(cls, pipeline: Any, shift: float | None) -> Schedule:
        """The pipelines scale by t themselves, and use their scheduler only to space σ."""
        return FlowSchedule(shift or 1.0, time_scale=1.0)

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        return super().predict(network, x, timestep, {**condition, "padding_mask": x.new_zeros(1, 1, *x.shape[-2:])})


@PIPELINE_FAMILIES.register_module("Cosmos2VideoToWorldPipeline")
class CosmosPredict2Video(CosmosPredict2):
    """Continues a clip's first frame, which the network sees clean and which has no loss."""

    #: The pipeline's defaults.
    fps, sigma_conditioning = 16, 1e-4

    def given(self, x0: Tensor) -> Condition:
        if x0.shape[2] < 2:
            raise ConfigError("This pipeline continues a first frame, so it needs clips with more frames than one.")
        return {"first_frame": x0[:, :, :1]}

    def denoise(self, network: nn.Module, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        c_skip, c_out, c_in, time = self.schedule.scalings(per_sample(sigma, x))
        arguments: dict[str, Any] = dict(condition)
        first = arguments.pop("first_frame")
        is_given = (torch.arange(x.shape[2], device=x.device) == 0).view(1, 1, -1, 1, 1)
        time = torch.where(is_given, self.sigma_conditioning / (1 + self.sigma_conditioning), time)
        arguments |= {"fps": self.fps, "condition_mask": is_given.expand_as(x[:, :1]).to(x.dtype)}
        output = self.predict(network, torch.where(is_given, first, c_in * x), time, arguments)
        return torch.where(is_given, first, c_skip * x + c_out * output.float())


def load_family(pretrained: str, shift: float | None, dtypes: Mapping[str, torch.dtype], **options: Any) -> Any:
    """The family of the pipeline `pretrained`, loaded. `dtypes` has those of the "network" and the "text" encoders."""
    diffusers = import_extra("diffusers", "diffusion")
    try:
        name = diffusers.DiffusionPipeline.load_config(pretrained, revision=options.get("revision"))["_class_name"]
        kind = PIPELINE_FAMILIES.get(name)
        if kind is None:
            raise ConfigError(
                f"{pretrained} holds a {name}, and pimm knows {', '.join(PIPELINE_FAMILIES.module_dict)}. Subclass "
                f"pimm.models.diffusion.PipelineFamily, decorate it with @PIPELINE_FAMILIES.register_module({name!r}), "
                "and name its module in custom_imports. docs/diffusion-reference.md has an example."
            )
        by_part = {kind.network: dtypes["network"], **dict.fromkeys(kind.text_encoders, dtypes["text"])}
        pipeline = kind.load(pretrained, dtype={"default": torch.float32, **by_part}, **options)
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"cannot load pretrained={pretrained!r}. Give a diffusers pipeline: its name on the hub, or the folder "
            f"with its model_index.json. {cause}"
        ) from error
    return kind(pipeline, kind.read_schedule(pipeline, shift))
