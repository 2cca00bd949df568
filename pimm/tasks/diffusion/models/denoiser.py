"""Makes a denoising model of any network: D(x, σ) = c_skip·x + c_out·net(c_in·x, c_noise, condition).

The scalings and the training distribution are those of table 1 of arXiv 2206.00364.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS, build_model
from pimm.tasks.diffusion.models.protocol import SIGMA_MAX, SIGMA_MIN, per_sample, with_captions
from pimm.utils.errors import ConfigError

TEXT_EMBEDDINGS, TEXT_MASK = "t5_text_embeddings", "t5_text_mask"


class Scaling(NamedTuple):
    c_skip: Tensor
    c_out: Tensor
    c_in: Tensor
    c_noise: Tensor


@MODELS.register_module()
class PreconditionedDenoiser(nn.Module):
    """Trains `backbone(x, c_noise, **condition)` to denoise images (B, C, H, W) or video (B, C, T, H, W).

    `condition` maps the backbone's keyword arguments to batch keys. When a sample's condition is dropped, its integer
    labels become `num_classes` and its floats 0. `text_encoder(captions)` returns the embeddings (B, L, D) and the
    mask (B, L) that become `t5_text_embeddings` and `t5_text_mask` unless the batch has them. A `tokenizer` has
    `encode` and `decode`, and is frozen. `clip_size` is (frames, height, width) in pixels, for datasets to follow.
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
        self.scaling = scaling
        self.sigma_data = sigma_data
        self.data_key = data_key
        self.condition_keys = dict(condition or {})
        self.num_classes = num_classes
        self.condition_dropout = condition_dropout
        self.input_caption_key = input_caption_key
        self.clip_size = clip_size
        self.c_noise_scale = c_noise_scale
        self.sigma_min, self.sigma_max = sigma_min, sigma_max
        self.log_sigma_mean, self.log_sigma_std = log_sigma_mean, log_sigma_std
        self._check_settings()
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
        for name in ("tokenizer", "text_encoder"):
            if (kind := type(getattr(self, name))).__module__.startswith(("diffusers.", "transformers.")):
                raise ConfigError(
                    f"{name}: a {kind.__name__} needs its pipeline's scaling or tokenizer. Use DiffusersDenoiser("
                    "pretrained=...), or wrap it in a module that takes and returns what this class documents."
                )
        if self.text_encoder is not None and TEXT_EMBEDDINGS not in self.condition_keys.values():
            raise ConfigError(
                f"Nothing reads text_encoder. Name the backbone's argument: condition=dict(text={TEXT_EMBEDDINGS!r})."
            )

    def train(self, mode: bool = True) -> Any:
        """Frozen encoders stay in eval mode, so that training and validation see the same inputs."""
        super().train(mode)
        for encoder in (self.text_encoder, self.tokenizer):
            if encoder is not None and not any(p.requires_grad for p in encoder.parameters()):
                encoder.eval()
        return self

    def get_video_height_width(self) -> tuple[int, int] | None:
        return None if self.clip_size is None else (self.clip_size[1], self.clip_size[2])

    def get_num_video_frames(self) -> int | None:
        return None if self.clip_size is None else self.clip_size[0]

    def scalings(self, sigma: Tensor) -> Scaling:
        """The four factors at `sigma`. The loss weight is 1 / c_out² under either scaling."""
        if self.scaling == "rectified_flow":
            time = sigma / (1 + sigma)
            return Scaling(1 / (1 + sigma), -time, 1 / (1 + sigma), time)
        c_in = (sigma**2 + self.sigma_data**2).rsqrt()
        return Scaling((self.sigma_data * c_in) ** 2, sigma * self.sigma_data * c_in, c_in, sigma.log() / 4)

    def get_x0_and_condition(self, batch: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """The clean data in at least float32, with uint8 mapped to -1..1, and the backbone's keyword arguments."""
        data = _entry(batch, self.data_key or ("video" if "video" in batch else "image"), "data_key")
        x0 = data / 127.5 - 1 if data.dtype == torch.uint8 else data
        if self.tokenizer is not None:
            x0 = self.tokenizer.encode(x0.to(_dtype_of(self.tokenizer)))
        if self.text_encoder is not None and TEXT_EMBEDDINGS not in batch:
            captions = _entry(with_captions(self, batch), self.input_caption_key, "input_caption_key")
            embeddings, mask = self.text_encoder(captions)
            batch = {**batch, TEXT_EMBEDDINGS: embeddings, TEXT_MASK: mask}
        condition = {name: _entry(batch, key, "condition") for name, key in self.condition_keys.items()}
        for name, value in condition.items():
            if not isinstance(value, Tensor):
                raise ConfigError(
                    f"model.condition.{name} must name a tensor, and {self.condition_keys[name]!r} is a "
                    f"{type(value).__name__}. For captions, set model.text_encoder and name {TEXT_EMBEDDINGS!r}."
                )
        return x0.to(torch.promote_types(x0.dtype, torch.float32)), condition

    def drop_condition(self, condition: Mapping[str, Any], where: Tensor | None = None) -> dict[str, Any]:
        """`condition` as the unconditional model sees it, for all samples or for those that `where` (B,) marks."""
        result = {}
        for name, value in condition.items():
            null = self._null(self.condition_keys[name], value)
            result[name] = null if where is None else torch.where(per_sample(where, value), null, value)
        return result

    def _null(self, key: str, value: Tensor) -> Tensor:
        null = torch.zeros_like(value)
        if key == TEXT_MASK:
            null[:, 0] = 1  # One empty token: the prompt's length must not show, and attention needs a key.
        elif not value.is_floating_point() and value.dtype != torch.bool:
            if self.num_classes is None:
                raise ConfigError(f"Set model.num_classes: it is the label that stands for a dropped {key!r}.")
            null += self.num_classes
        return null

    def denoise(self, x: Tensor, sigma: Tensor, condition: Mapping[str, Any]) -> Tensor:
        """The estimate of x0 from `x` at the noise levels `sigma` (B,)."""
        c_skip, c_out, c_in, c_noise = self.scalings(per_sample(sigma, x))
        dtype = _dtype_of(self.backbone)
        arguments = {name: value.to(dtype) if value.is_floating_point() else value for name, value in condition.items()}
        output = self.backbone((c_in * x).to(dtype), self.c_noise_scale * c_noise.reshape(-1), **arguments)
        output = output if isinstance(output, Tensor) else output[0]
        if output.shape != x.shape:
            raise ConfigError(f"model.backbone turned shape {tuple(x.shape)} into {tuple(output.shape)}, not the same.")
        return c_skip * x + c_out * output.to(x.dtype)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        x0, condition = self.get_x0_and_condition(batch)
        if self.training and self.condition_dropout and condition:
            condition = self.drop_condition(condition, torch.rand(len(x0), device=x0.device) < self.condition_dropout)
        log_sigma = self.log_sigma_mean + self.log_sigma_std * torch.randn(len(x0), device=x0.device, dtype=x0.dtype)
        sigma = log_sigma.exp().clamp(self.sigma_min, self.sigma_max)
        estimate = self.denoise(x0 + per_sample(sigma, x0) * torch.randn_like(x0), sigma, condition)
        errors = (estimate - x0).square().flatten(1).mean(dim=1)
        return {"loss": (errors / self.scalings(sigma).c_out.square()).mean()}

    def decode(self, x0: Tensor) -> Tensor:
        """Pixels from -1 to 1."""
        return x0 if self.tokenizer is None else self.tokenizer.decode(x0.to(_dtype_of(self.tokenizer)))


def _built(part: Any) -> Any:
    return part if part is None or isinstance(part, nn.Module) else build_model(part)


def _dtype_of(module: nn.Module) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def _entry(batch: Mapping[str, Any], key: str, setting: str) -> Any:
    if key not in batch:
        raise ConfigError(f"The batch has no {key!r}, only {', '.join(batch)}. Set model.{setting} to match the data.")
    return batch[key]
