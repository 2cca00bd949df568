"""Fine-tunes the denoiser of a diffusers pipeline."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.models.finetuning import FineTunedModel, train_in_float32
from pimm.models.lora import add_lora, portable_adapter, with_adapter
from pimm.models.quantization import check_quantize, is_quantized, quantize_linear_layers
from pimm.parallel.context import TokenSplit
from pimm.tasks.diffusion.models.adapters import save_adapter, save_for_comfy
from pimm.tasks.diffusion.models.context import split_network
from pimm.tasks.diffusion.models.draws import SampleDraws, upload
from pimm.tasks.diffusion.models.encoders import FrozenEncoders
from pimm.tasks.diffusion.models.families.base import Condition
from pimm.tasks.diffusion.models.families.loading import PipelineSource
from pimm.tasks.diffusion.models.protocol import CLIP_RECORD, GIVEN_FRAMES, ClipRules, per_sample
from pimm.utils.errors import ConfigError
from pimm.utils.records import recalled

logger = logging.getLogger("pimm")

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
#: The layers at the network's two ends, which are small and sensitive.
_NOT_QUANTIZED = ("embed", "^time", "^crossattn_proj", "^norm_out", "^proj_out")
#: A file in an exported pipeline, which tells `pimm predict` what the run knew.
SAMPLING_FILE = "pimm_sampling.json"


class PipelineCondition(NamedTuple):
    """The embedded captions, which guidance drops, and what is given of the clean data, which it keeps."""

    text: Condition
    given: Condition


@MODELS.register_module()
class DiffusersDenoiser(FineTunedModel):
    """A pipeline of diffusers as a denoising model, with its VAE, text encoders and noise schedule.

    A batch has `video` or `image` (uint8, or from -1 to 1) and `prompt`. `latents` and `text_embeddings` may take
    their places. Its `num_conditional_frames` fixes the number of given latent frames, where a family varies it.

    Args:
        pretrained: The pipeline's name on the hub, or the folder with its `model_index.json`.
        lora: The arguments of peft's `LoraConfig`. `target_modules` defaults to the attention projections, and for
            Cosmos Predict2.5 also the MLPs. None trains all weights.
        dtype: "float32", "bfloat16" or "float16", for the frozen weights and the network's arithmetic. What trains,
            and the VAE, stay in float32. "float16" gets a loss scale.
        condition_dropout: The chance that a training sample's caption is dropped. None is 0.1, and 0.2 for Cosmos.
        negative_prompt: What guidance steers away from. With "", that is the dropped caption of training.
        shift: For flow matching, the factor on σ. A larger one trains at higher noise. None is the pipeline's.
        gradient_checkpointing: Recomputes the blocks' activations in the backward pass.
        revision: A branch, tag or commit on the hub.
        variant: As in `from_pretrained`, such as "fp16".
        recipe: The settings of one family, such as dict(expert="low"). The reference lists them.
        quantize: "4bit" or "8bit" holds the frozen network's linear layers in so many bits. It needs `lora`.
    """

    input_caption_key = "ai_caption"

    def __init__(
        self,
        pretrained: str,
        lora: Any = None,
        dtype: str = "float32",
        condition_dropout: float | None = None,
        negative_prompt: str = "",
        shift: float | None = None,
        gradient_checkpointing: bool = False,
        revision: str | None = None,
        variant: str | None = None,
        recipe: Mapping[str, Any] | None = None,
        quantize: str | None = None,
    ) -> None:
        super().__init__()
        _check_settings(dtype, condition_dropout, shift)
        check_quantize(quantize, has_lora=lora is not None)
        self.compute_dtype = _DTYPES[dtype]
        self.has_lora = lora is not None
        self.source = PipelineSource(os.path.expanduser(pretrained), revision, variant).pinned()
        trained_dtype = torch.float32 if self.float32_weights and not self.has_lora else self.compute_dtype
        self.family = self.source.load_family(shift, recipe or {}, trained_dtype, frozen_dtype=self.compute_dtype)
        #: What a model that is built from an export needs to sample as this one does.
        self._sampling_settings = {"negative_prompt": negative_prompt, "shift": shift, "recipe": dict(recipe or {})}
        self.network = getattr(self.family.pipeline, self.family.network)
        self.encoders = FrozenEncoders(self.family, self.network)
        self.takes_text = "text" in self.encoders.kinds
        if negative_prompt and not self.takes_text:
            raise ConfigError(f"negative_prompt={negative_prompt!r}: {pretrained} takes no text. Remove it.")
        self.negative_prompt = negative_prompt
        self.condition_dropout = self.family.condition_dropout if condition_dropout is None else condition_dropout
        self.sigma_min = self.family.schedule.sigma_min
        self.sigma_max = self.family.schedule.sigma_max
        self.trained_sigmas = self.family.trained_sigmas()
        self._token_split: TokenSplit | None = None
        if gradient_checkpointing:
            self.network.enable_gradient_checkpointing()
        if quantize is not None:
            quantize_linear_layers(self.network, quantize, keep=_NOT_QUANTIZED)
        if self.has_lora:
            self._add_lora(lora, os.fspath(pretrained))
        self.train()

    def _add_lora(self, lora: Any, source: str) -> None:
        loaded = list(self.network.parameters())
        if isinstance(lora, Mapping):
            lora = {"target_modules": list(self.family.lora_targets), **lora}
        self.network = add_lora(self.network, lora)
        train_in_float32(self.network)
        self.omit_frozen(source, loaded)

    def split_tokens(self, split: TokenSplit) -> None:
        """For `parallel.context`: from now on, compute only this rank's share of the tokens."""
        if self._token_split is None:
            self._token_split = split
            for network in [getattr(self.family.pipeline, self.family.network), *self.encoders.modules["expert"]]:
                split_network(network, self.family, split)

    # What datasets ask.

    def get_video_height_width(self) -> tuple[int, int] | None:
        return self.family.default_size()

    def get_num_video_frames(self) -> int | None:
        return None if self.family.is_video else 1

    def clip_rules(self) -> ClipRules:
        return self.family.clip_rules()

    # The condition.

    def get_x0_and_condition(self, batch: Mapping[str, Any]) -> tuple[Tensor, PipelineCondition]:
        if "latents" in batch:
            x0 = batch["latents"].float()
            given = batch.get("given", {})
        elif "video" in batch or "image" in batch:
            x0, given = self.encoders.encode(batch["video" if "video" in batch else "image"])
        else:
            raise ConfigError(f"The batch needs 'video', 'image' or 'latents', and has only {', '.join(batch)}.")
        given = {**given, **self.family.given(x0)}
        if GIVEN_FRAMES in batch and GIVEN_FRAMES in given:
            given[GIVEN_FRAMES] = torch.as_tensor(batch[GIVEN_FRAMES], device=x0.device).expand(len(x0))
        return x0, PipelineCondition(self._text(batch), given)

    def _text(self, batch: Mapping[str, Any]) -> Condition:
        if not self.takes_text:
            return {}
        if "text_embeddings" in batch:
            return batch["text_embeddings"]
        captions = batch.get(self.input_caption_key, batch.get("prompt"))
        if captions is None:
            raise ConfigError(f"The pipeline needs captions as 'prompt', and the batch has only {', '.join(batch)}.")
        return self.encoders.text(captions)

    def _constant_text(self, caption: str, like: Condition) -> Condition:
        """One caption for all samples of `like`. The empty one is what the family trains a dropped caption with."""
        if not like or (not caption and self.family.drops_text_to_zeros):
            return {name: value.new_zeros(()).expand_as(value) for name, value in like.items()}
        encoded = self.encoders.constant_text(caption)
        return {name: encoded[name].to(value.dtype).expand_as(value) for name, value in like.items()}

    def drop_condition(self, condition: PipelineCondition) -> PipelineCondition:
        return condition._replace(text=self._constant_text(self.negative_prompt, condition.text))

    def embed_guidance(self, condition: PipelineCondition, guidance: float) -> PipelineCondition | None:
        """A distilled network, such as Flux.1-dev's, takes the guidance as an input. Its scale counts from 1."""
        if "guidance" not in condition.given or self.negative_prompt:
            return None
        scale = torch.full_like(condition.given["guidance"], 1 + guidance)
        return condition._replace(given={**condition.given, "guidance": scale})

    # Denoising.

    def _estimate(self, network: nn.Module, x: Tensor, sigma: Tensor, condition: PipelineCondition) -> Tensor:
        arguments = {**condition.text, **condition.given}
        if self._token_split is not None:
            self._token_split.begin(self.family.token_counts(x, arguments))
        # A model in half precision keeps its dtype, whatever `amp_dtype` is.
        is_half = self.compute_dtype != torch.float32
        with torch.autocast(x.device.type, self.compute_dtype) if is_half else nullcontext():
            return self.family.denoise(network, x.float(), sigma.float(), arguments)

    def denoise(self, x: Tensor, sigma: Tensor, condition: PipelineCondition) -> Tensor:
        """The estimate of x0 from x = x0 + σ·ε, clipped if the pipeline's scheduler clips it."""
        if self.family.other_network is None:
            estimate = self._estimate(self.network, x, sigma, condition)
        else:
            estimate = self._estimate_by_experts(x, sigma, condition)
        clip = self.family.schedule.clip
        return estimate if clip is None else estimate.clamp(-clip, clip)

    def _estimate_by_experts(self, x: Tensor, sigma: Tensor, condition: PipelineCondition) -> Tensor:
        low, high = self.trained_sigmas
        is_trained = sigma >= low if low > self.sigma_min else sigma <= high
        if is_trained.all():
            return self._estimate(self.network, x, sigma, condition)
        other = self._estimate(self.encoders.other_expert(), x, sigma, condition)
        if not is_trained.any():
            return other
        return torch.where(per_sample(is_trained, x), self._estimate(self.network, x, sigma, condition), other)

    def decode(self, x0: Tensor) -> Tensor:
        """Pixels from -1 to 1."""
        return self.encoders.decode(x0)

    # Training.

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        self.encoders.release_expert()
        x0, condition = self.get_x0_and_condition(batch)
        sigma, noisy, condition = self._draw(x0, condition, fixes_given_frames=GIVEN_FRAMES in batch)
        errors = (self._estimate(self.network, noisy, sigma, condition) - x0).square().flatten(1).mean(dim=1)
        c_out = self.family.schedule.scalings(sigma).c_out
        return {"loss": self.family.loss_scale * (errors / c_out.square()).mean()}

    @torch.compiler.disable
    def _draw(
        self, x0: Tensor, condition: PipelineCondition, fixes_given_frames: bool
    ) -> tuple[Tensor, Tensor, PipelineCondition]:
        """Each sample's noise level and noisy latents and, in training, its dropped caption and given frames."""
        draws = SampleDraws(len(x0))
        sigma = upload(self.family.draw_sigma(draws, x0.shape).float(), x0.device)
        noisy = x0 + per_sample(sigma, x0) * draws.noise(x0)
        text, given = condition
        if self.training and self.condition_dropout and text:
            is_dropped = upload(draws.uniform("dropped text") < self.condition_dropout, x0.device)
            empty = self._constant_text("", text)
            text = {name: torch.where(per_sample(is_dropped, kept), empty[name], kept) for name, kept in text.items()}
        if self.training and not fixes_given_frames and (counts := self.family.draw_given_frames(draws)) is not None:
            given = {**given, GIVEN_FRAMES: upload(counts, x0.device)}
        return sigma, noisy, PipelineCondition(text, given)

    # Results.

    def export(self, folder: Path, adapter: bool = False) -> None:
        """Write the pipeline with LoRA merged into it, or the `adapter` alone."""
        if adapter:
            self._check_has_adapter()
            save_adapter(self.network, self.family, folder)
            if self.family.network == "transformer_2":
                logger.info("This adapter is the low-noise expert's. Load it with load_into_transformer_2=True.")
        else:
            self._save_pipeline(folder)
        for name, value in self.family.pipeline_arguments().items():
            logger.info(f"To sample as the run does, call the pipeline with {name}={value}.")

    def export_adapter_file(self, path: Path) -> None:
        """Write the adapter as one file, with the keys that ComfyUI reads."""
        self._check_has_adapter()
        save_for_comfy(self.network, self.family, path)

    def _check_has_adapter(self) -> None:
        if not self.has_lora:
            raise ConfigError("--adapter needs a model with lora=dict(...). Leave it out for the whole pipeline.")

    def _save_pipeline(self, folder: Path) -> None:
        pipeline = self.family.pipeline
        if is_quantized(self.network):
            base = self.source.load_network(self.family, self.compute_dtype)
            merged = with_adapter(base, portable_adapter(self.network)).merge_and_unload()
            pipeline.register_modules(**{self.family.network: merged})
        elif self.has_lora:
            self.network.merge_and_unload()  # In place, so in the pipeline too.
        pipeline.save_pretrained(folder)
        for name in self.family.text_encoders:
            if (encoder := getattr(pipeline, name)) is not None:
                _state_float32(encoder.config, folder / name)
        settings = {"format_version": 1, "model": self._sampling_settings, "clip": recalled(CLIP_RECORD)}
        (folder / SAMPLING_FILE).write_text(json.dumps(settings, indent=1), encoding="utf-8")


def _state_float32(config: Any, folder: Path) -> None:
    """By default diffusers loads its models in float32, and transformers in the dtype that their config states."""
    config.dtype = torch.float32
    for name in config.sub_configs:
        getattr(config, name).dtype = torch.float32
    config.save_pretrained(folder)


def _check_settings(dtype: str, condition_dropout: float | None, shift: float | None) -> None:
    if dtype not in _DTYPES:
        raise ConfigError(f"dtype={dtype!r} must be one of {', '.join(_DTYPES)}.")
    if condition_dropout is not None and not 0 <= condition_dropout <= 1:
        raise ConfigError(f"condition_dropout={condition_dropout} must lie between 0 and 1.")
    if shift is not None and shift <= 0:
        raise ConfigError(f"shift={shift} must be above 0.")
