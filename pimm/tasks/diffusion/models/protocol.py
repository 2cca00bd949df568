"""What makes a model a denoising model, to the validation and sampling hooks."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Protocol

from torch import Tensor

SIGMA_MIN = 0.002
SIGMA_MAX = 80.0


class Denoising(Protocol):
    """Two methods are needed. A model may also have:

    - `sigma_min` and `sigma_max`, by default 0.002 and 80;
    - `drop_condition(condition)`, which gives the unconditional counterpart that guidance needs;
    - `decode(x0)`, which turns latents into pixels from -1 to 1 for drawing;
    - `input_caption_key`, the batch key of its captions, by default "ai_caption".

    A model written for NVIDIA Cosmos counts too. It has `get_data_and_condition`, which gives (pixels, x0, condition),
    a `denoise` whose result has `.x0`, and its range of noise levels in `sde`.
    """

    def get_x0_and_condition(self, batch: Any) -> tuple[Tensor, Any]:
        """The clean data (B, ...) and whatever `denoise` takes as its condition, with none of it dropped."""

    def denoise(self, x: Tensor, sigma: Tensor, condition: Any) -> Tensor:
        """The estimate of x0 from x = x0 + sigma * noise. `sigma` is (B,)."""


def is_denoising(model: Any) -> bool:
    has_data = hasattr(model, "get_x0_and_condition") or hasattr(model, "get_data_and_condition")
    return has_data and callable(getattr(model, "denoise", None))


def x0_and_condition(model: Any, batch: Any) -> tuple[Tensor, Any]:
    if hasattr(model, "get_x0_and_condition"):
        return model.get_x0_and_condition(batch)
    # Cosmos normalises the pixels in the dict that it is given, which may be the trainer's own.
    _, x0, condition = model.get_data_and_condition(copy(batch))
    return x0, condition


def estimate_x0(model: Any, x: Tensor, sigma: Tensor, condition: Any) -> Tensor:
    result = model.denoise(x, sigma, condition)
    return result if isinstance(result, Tensor) else result.x0


def sigma_range(model: Any) -> tuple[float, float]:
    owner = model if hasattr(model, "sigma_min") or hasattr(model, "sigma_max") else getattr(model, "sde", None)
    return float(getattr(owner, "sigma_min", SIGMA_MIN)), float(getattr(owner, "sigma_max", SIGMA_MAX))


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """`values` (B,), shaped to broadcast over the samples of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def validation_sigmas(model: Any, count: int) -> list[float]:
    """`count` noise levels, evenly spaced in log sigma, from above the smallest up to the largest."""
    low, high = sigma_range(model)
    return [low * (high / low) ** (level / count) for level in range(1, count + 1)]


def with_captions(model: Any, batch: Any) -> Any:
    """`batch` with its `prompt` also under the key from which the model reads captions."""
    if not isinstance(batch, Mapping) or "prompt" not in batch:
        return batch
    key = getattr(model, "input_caption_key", "ai_caption")
    return batch if key in batch else {**batch, key: batch["prompt"]}
