"""Fine-tunes the denoiser of a diffusers pipeline."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pimm.models.builder import MODELS
from pimm.models.finetuning import FineTunedModel, add_lora, train_in_float32
from pimm.tasks.diffusion.models.encoders import FrozenEncoders
from pimm.tasks.diffusion.models.families import Condition, load_family
from pimm.tasks.diffusion.models.protocol import per_sample, with_captions
from pimm.utils.errors import ConfigError, import_extra

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class PipelineCondition(NamedTuple):
    """The embedded captions, which guidance drops, and what is given of the clean latents, which it keeps."""

    text: Condition
    given: Condition


@MODELS.register_module()
class DiffusersDenoiser(FineTunedModel):
    """A pipeline of diffusers as a denoising model, with its own VAE, text encoder and noise schedule.

    A batch has `video` or `image`, or their `latents`, and `prompt` or its `text_embeddings`. `lora` holds the
    arguments of peft's `LoraConfig`. `dtype` is that of the frozen weights and of the network's arithmetic; what
    trains, and the VAE, are in float32. A caption is replaced by the empty one with the chance `condition_dropout`, and
    guidance steers away from `negative_prompt`. `shift` replaces that of a flow schedule.
    """

    input_caption_key = "ai_caption"

    def __init__(
        self,
        pretrained: str,
        lora: Any = None,
        dtype: str = "float32",
        condition_dropout: float = 0.1,
        negative_prompt: str = "",
        shift: float | None = None,
        gradient_checkpointing: bool = False,
        revision: str | None = None,
        variant: str | None = None,
    ) -> None:
        super().__init__()
        if dtype not in _DTYPES:
            raise ConfigError(f"dtype={dtype!r} must be one of {', '.join(_DTYPES)}.")
        if not 0 <= condition_dropout <= 1:
            raise ConfigError(f"condition_dropout={condition_dropout} must lie between 0 and 1.")
        if shift is not None and shift <= 0:
            raise ConfigError(f"shift={shift} must be above 0.")
        self.compute_dtype, self.has_lora = _DTYPES[dtype], lora is not None
        self.condition_dropout, self.negative_prompt = condition_dropout, negative_prompt
        dtypes = {"network": self.compute_dtype if self.has_lora else torch.float32, "text": self.compute_dtype}
        self.family = load_family(os.path.expanduser(pretrained), shift, dtypes, revision=revision, variant=variant)
        self.encoders = FrozenEncoders(self.family, self._device)
        if negative_prompt and "text" not in self.encoders.kinds:
            raise ConfigError(f"negative_prompt={negative_prompt!r}: {pretrained} takes no text. Remove it.")
        self.sigma_min, self.sigma_max = self.family.schedule.sigma_min, self.family.schedule.sigma_max

        self.network = getattr(self.family.pipeline, self.family.network)
        if gradient_checkpointing:
            self.network.enable_gradient_checkpointing()
        if self.has_lora:
            loaded = list(self.network.parameters())
            defaults = {"target_modules": list(self.family.lora_targets)}
            self.network = add_lora(self.network, {**defaults, **lora} if isinstance(lora, Mapping) else lora)
            train_in_float32(self.network)
            self.omit_frozen(os.fspath(pretrained), loaded)
        self.train()

    def _device(self) -> torch.device:
        return next(self.network.parameters()).device

    def get_video_height_width(self) -> tuple[int, int] | None:
        return self.family.default_size()

    def get_num_video_frames(self) -> int | None:
        return None if self.family.is_video else 1

    def get_x0_and_condition(self, batch: Mapping[str, Any]) -> tuple[Tensor, PipelineCondition]:
        key = next((key for key in ("latents", "video", "image") if key in batch), None)
        if key is None:
            raise ConfigError(f"The batch needs 'video', 'image' or 'latents', and has only {', '.join(batch)}.")
        x0 = batch[key].float() if key == "latents" else self.encoders.latents(batch[key])
        return x0, PipelineCondition(self._text(batch), self.family.given(x0))

    def _text(self, batch: Mapping[str, Any]) -> Condition:
        if "text" not in self.encoders.kinds:
            return {}
        if "text_embeddings" in batch:
            return batch["text_embeddings"]
        if (captions := with_captions(self, batch).get(self.input_caption_key)) is None:
            raise ConfigError(f"The pipeline needs captions as 'prompt', and the batch has only {', '.join(batch)}.")
        return self.encoders.text(captions)

    def drop_condition(self, condition: PipelineCondition) -> PipelineCondition:
        return self._with_caption(condition, self.negative_prompt)

    def _with_caption(
        self, condition: PipelineCondition, caption: str, where: Tensor | None = None
    ) -> PipelineCondition:
        """`condition` with `caption` for all samples, or for those that `where` (B,) marks."""
        text = {}
        for name, own in condition.text.items():
            other = self.encoders.constant_text(caption)[name].to(own.dtype).expand_as(own)
            text[name] = other if where is None else torch.where(per_sample(where, own), other, own)
        return condition._replace(text=text)

    def _estimate(self, x: Tensor, sigma: Tensor, condition: PipelineCondition) -> Tensor:
        device, dtype = x.device.type, self.compute_dtype
        arguments = x.float(), sigma.float(), {**condition.text, **condition.given}
        if dtype == torch.float32 or torch.is_autocast_enabled(device):
            return self.family.denoise(self.network, *arguments)
        with torch.autocast(device, dtype):
            return self.family.denoise(self.network, *arguments)

    def denoise(self, x: Tensor, sigma: Tensor, condition: PipelineCondition) -> Tensor:
        """The estimate of x0 from x = x0 + σ·ε, clipped if the pipeline's scheduler clips it."""
        estimate, clip = self._estimate(x, sigma, condition), self.family.schedule.clip
        return estimate if clip is None else estimate.clamp(-clip, clip)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        x0, condition = self.get_x0_and_condition(batch)
        schedule = self.family.schedule
        sigma, noise = schedule.draw(len(x0), x0.device), torch.randn(x0.shape, device=x0.device)
        if self.training and self.condition_dropout:
            condition = self._with_caption(condition, "", torch.rand_like(sigma) < self.condition_dropout)
        estimate = self._estimate(x0 + per_sample(sigma, x0) * noise, sigma, condition)
        errors = (estimate - x0).square().flatten(1).mean(dim=1)
        return {"loss": (errors / schedule.scalings(sigma).c_out.square()).mean()}

    def decode(self, x0: Tensor) -> Tensor:
        """Pixels from -1 to 1."""
        return self.encoders.pixels(x0)

    def export(self, folder: Path, adapter: bool = False) -> None:
        """Write the pipeline with LoRA merged into it, or the `adapter` alone."""
        if adapter and not self.has_lora:
            raise ConfigError("--adapter needs a model with lora=dict(...). Leave it out for the whole pipeline.")
        if adapter:
            return _save_adapter(self.network, self.family.network, folder)
        if self.has_lora:
            self.network.merge_and_unload()  # In place, so in the pipeline too.
        self.family.pipeline.save_pretrained(folder)


def _save_adapter(network: Any, component: str, folder: Path) -> None:
    """As `load_lora_weights` takes it or, for a network to which diffusers cannot add LoRA, as peft does."""
    if not hasattr(network.get_base_model(), "load_lora_adapter"):
        return network.save_pretrained(folder)
    weights = import_extra("peft", "diffusion").get_peft_model_state_dict(network)
    import_extra("diffusers.loaders.lora_base", "diffusion").LoraBaseMixin.write_lora_layers(
        {f"{component}.{key.removeprefix('base_model.model.')}": value for key, value in weights.items()},
        save_directory=folder,
        is_main_process=True,
        weight_name=None,
        save_function=None,
        safe_serialization=True,
        lora_adapter_metadata={
            f"{component}.{key}": value for key, value in network.active_peft_config.to_dict().items()
        },
    )
