"""Makes a denoising model of any network: D(x, σ) = c_skip·x + c_out·net(c_in·x, c_noise, condition).

The scalings and the training distribution are those of table 1 of arXiv 2206.00364.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS, build_model
from pimm.tasks.diffusion.models.draws import SampleDraws, upload
from pimm.tasks.diffusion.models.encoders import to_unit_range
from pimm.tasks.diffusion.models.protocol import SIGMA_MAX, SIGMA_MIN, per_sample
from pimm.tasks.diffusion.models.schedules import Scaling, flow_scalings
from pimm.utils.errors import ConfigError

TEXT_EMBEDDINGS = "t5_text_embeddings"
TEXT_MASK = "t5_text_mask"
Condition = dict[str, Tensor]


@MODELS.register_module()
class PreconditionedDenoiser(nn.Module):
    """Trains `backbone(x, c_noise, **condition)` to denoise images (B, C, H, W) or video (B, C, T, H, W).

    Args:
        backbone: The network, or its config. It returns the shape of `x`.
        scaling: "edm" is the preconditioning of arXiv 2206.00364. "rectified_flow" has t = σ/(1+σ).
        sigma_data: The data's standard deviation, for "edm".
        data_key: The batch key of the data. None is `video` if it is there, else `image`. uint8 maps to -1..1.
        condition: Maps the backbone's keyword arguments to batch keys.
        num_classes: The label that stands for a dropped one.
        condition_dropout: The chance that a training sample's labels become `num_classes`, and its floats 0.
        text_encoder: A module from a list of captions to embeddings (B, L, D) and a mask (B, L). They join the batch
            as `t5_text_embeddings` and `t5_text_mask`, unless it has stored ones. A frozen one stays in eval mode.
        input_caption_key: The batch key of the captions. Without it, `prompt` is read.
        tokenizer: A frozen module with `encode` and `decode`, for diffusion in latents.
        clip_size: (frames, height, width) in pixels, for the datasets to follow.
        c_noise_scale: Multiplies `c_noise`. Use 1000 for a rectified-flow network that expects timesteps.
        sigma_min: The lowest noise level.
        sigma_max: The highest noise level.
        log_sigma_mean: The mean of ln σ in training.
        log_sigma_std: Its standard deviation.
    """

    def __init__(
        self,
        backbone: Any,
        scaling: str = "edm",
        sigma_data: float = 0.5,
        data_key: str | None = None,
        condition: Mapping[str, str] | None = None,
        num_classes: int | None = None,
        condition_dropout: float = 0.1,
        text_encoder: Any = None,
        input_caption_key: str = "ai_caption",
        tokenizer: Any = None,
        clip_size: Sequence[int] | None = None,
        c_noise_scale: float = 1.0,
        sigma_min: float = SIGMA_MIN,
        sigma_max: float = SIGMA_MAX,
        log_sigma_mean: float = -1.2,
        log_sigma_std: float = 1.2,
    ) -> None:
        super().__init__()
        self.backbone = _built(backbone)
        self.text_encoder = _built(text_encoder)
        self.tokenizer = None if tokenizer is None else _built(tokenizer).requires_grad_(False)
        self.takes_text = text_encoder is not None
        self.scaling = scaling
        self.sigma_data = sigma_data
        self.data_key = data_key
        self.condition_keys = dict(condition or {})
        self.num_classes = num_classes
        self.condition_dropout = condition_dropout
        self.input_caption_key = input_caption_key
        self.clip_size = clip_size
        self.c_noise_scale = c_noise_scale
        self.sigma_min = sigma_min
        self.sigma_max = sigma_max
        self.log_sigma_mean = log_sigma_mean
        self.log_sigma_std = log_sigma_std
        self._check_settings()
        self._check_encoders()
        self.train()

    def _check_settings(self) -> None:
        if self.scaling not in ("edm", "rectified_flow"):
            raise ConfigError(f"scaling={self.scaling!r} must be 'edm' or 'rectified_flow'.")
        if not 0 <= self.condition_dropout <= 1:
            raise ConfigError(f"condition_dropout={self.condition_dropout} must lie between 0 and 1.")
        if not 0 < self.sigma_min < self.sigma_max:
            raise ConfigError(f"sigma_min={self.sigma_min} must lie between 0 and sigma_max={self.sigma_max}.")
        if self.sigma_data <= 0:
            raise ConfigError(f"sigma_data={self.sigma_data} must be above 0.")
        if self.clip_size is not None and (len(self.clip_size) != 3 or min(self.clip_size) < 1):
            raise ConfigError(f"clip_size={self.clip_size!r} must be (frames, height, width).")

    def _check_encoders(self) -> None:
        for name, encoder in {"tokenizer": self.tokenizer, "text_encoder": self.text_encoder}.items():
            if type(encoder).__module__.startswith(("diffusers.", "transformers.")):
                raise ConfigError(
                    f"{name}: a {type(encoder).__name__} needs its pipeline's scaling or tokenizer. Use "
                    "DiffusersDenoiser(pretrained=...), or wrap it in a module that takes and returns what this class "
                    "documents."
                )
        if self.takes_text and TEXT_EMBEDDINGS not in self.condition_keys.values():
            raise ConfigError(
                f"Nothing reads text_encoder. Name the backbone's argument: condition=dict(text={TEXT_EMBEDDINGS!r})."
            )

    def train(self, mode: bool = True) -> "PreconditionedDenoiser":
        """Frozen encoders stay in eval mode, so that training and validation see the same inputs."""
        super().train(mode)
        for encoder in (self.text_encoder, self.tokenizer):
            if encoder is not None and not any(parameter.requires_grad for parameter in encoder.parameters()):
                encoder.eval()
        return self

    def get_video_height_width(self) -> tuple[int, int] | None:
        return None if self.clip_size is None else (self.clip_size[1], self.clip_size[2])

    def get_num_video_frames(self) -> int | None:
        return None if self.clip_size is None else self.clip_size[0]

    def scalings(self, sigma: Tensor) -> Scaling:
        """The four factors at `sigma`. The loss weight is 1 / c_out² under either scaling."""
        if self.scaling == "rectified_flow":
            return flow_scalings(sigma)
        c_in = (sigma**2 + self.sigma_data**2).rsqrt()
        return Scaling((self.sigma_data * c_in) ** 2, sigma * self.sigma_data * c_in, c_in, sigma.log() / 4)

    def get_x0_and_condition(self, batch: Mapping[str, Any]) -> tuple[Tensor, Condition]:
        """The clean data in at least float32, with uint8 mapped to -1..1, and the backbone's keyword arguments."""
        data_key = self.data_key or ("video" if "video" in batch else "image")
        x0 = to_unit_range(_entry(batch, data_key, "data_key"))
        if self.tokenizer is not None:
            x0 = self.tokenizer.encode(x0.to(_dtype_of(self.tokenizer)))
        return x0.to(torch.promote_types(x0.dtype, torch.float32)), self._condition(batch)

    def _condition(self, batch: Mapping[str, Any]) -> Condition:
        if self.takes_text and TEXT_EMBEDDINGS not in batch:
            key = "prompt" if "prompt" in batch and self.input_caption_key not in batch else self.input_caption_key
            embeddings, mask = self.text_encoder(_entry(batch, key, "input_caption_key"))
            batch = {**batch, TEXT_EMBEDDINGS: embeddings, TEXT_MASK: mask}
        condition = {name: _entry(batch, key, "condition") for name, key in self.condition_keys.items()}
        for name, value in condition.items():
            if not isinstance(value, Tensor):
                raise ConfigError(
                    f"model.condition.{name} must name a tensor, and {self.condition_keys[name]!r} is a "
                    f"{type(value).__name__}. For captions, set model.text_encoder and name {TEXT_EMBEDDINGS!r}."
                )
        return condition

    def drop_condition(self, condition: Condition, where: Tensor | None = None) -> Condition:
        """`condition` as the unconditional model sees it, for all samples or for those that `where` (B,) marks."""
        dropped = {name: self._null(self.condition_keys[name], value) for name, value in condition.items()}
        if where is None:
            return dropped
        return {name: torch.where(per_sample(where, kept), dropped[name], kept) for name, kept in condition.items()}

    def _null(self, key: str, value: Tensor) -> Tensor:
        null = torch.zeros_like(value)
        if key == TEXT_MASK:
            null[:, 0] = 1  # One empty token: the prompt's length must not show, and attention needs a key.
        elif not value.is_floating_point() and value.dtype != torch.bool:
            if self.num_classes is None:
                raise ConfigError(f"Set model.num_classes: it is the label that stands for a dropped {key!r}.")
            null += self.num_classes
        return null

    def denoise(self, x: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        """The estimate of x0 from `x` at the noise levels `sigma` (B,)."""
        c_skip, c_out, c_in, c_noise = self.scalings(per_sample(sigma, x))
        dtype = _dtype_of(self.backbone)
        arguments = {name: value.to(dtype) if value.is_floating_point() else value for name, value in condition.items()}
        output = self.backbone((c_in * x).to(dtype), self.c_noise_scale * c_noise.reshape(-1), **arguments)
        if not isinstance(output, Tensor):
            output = output[0]
        if output.shape != x.shape:
            raise ConfigError(f"model.backbone turned shape {tuple(x.shape)} into {tuple(output.shape)}, not the same.")
        return c_skip * x + c_out * output.to(x.dtype)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        x0, condition = self.get_x0_and_condition(batch)
        sigma, noise, is_dropped = self._draw(x0)
        if self.training and self.condition_dropout:
            condition = self.drop_condition(condition, is_dropped)
        estimate = self.denoise(x0 + per_sample(sigma, x0) * noise, sigma, condition)
        errors = (estimate - x0).square().flatten(1).mean(dim=1)
        return {"loss": (errors / self.scalings(sigma).c_out.square()).mean()}

    @torch.compiler.disable
    def _draw(self, x0: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's noise level, its noise, and whether its condition is dropped."""
        draws = SampleDraws(len(x0))
        log_sigma = self.log_sigma_mean + self.log_sigma_std * draws.normal("noise level")
        sigma = log_sigma.exp().clamp(self.sigma_min, self.sigma_max).to(x0.dtype)
        is_dropped = draws.uniform("dropped condition") < self.condition_dropout
        return upload(sigma, x0.device), draws.noise(x0), upload(is_dropped, x0.device)

    def decode(self, x0: Tensor) -> Tensor:
        """Pixels from -1 to 1."""
        return x0 if self.tokenizer is None else self.tokenizer.decode(x0.to(_dtype_of(self.tokenizer)))


def _built(part: Any) -> Any:
    return part if part is None or isinstance(part, nn.Module) else build_model(part)


def _dtype_of(module: nn.Module) -> torch.dtype:
    return next((parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()), torch.float32)


def _entry(batch: Mapping[str, Any], key: str, setting: str) -> Any:
    if key not in batch:
        raise ConfigError(f"The batch has no {key!r}, only {', '.join(batch)}. Set model.{setting} to match the data.")
    return batch[key]
