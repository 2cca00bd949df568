"""What makes a model a denoising model, to the validation and sampling hooks."""

from collections.abc import Mapping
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
    """

    def get_x0_and_condition(self, batch: Any) -> tuple[Tensor, Any]:
        """The clean data (B, ...) and whatever `denoise` takes as its condition, with none of it dropped."""

    def denoise(self, x: Tensor, sigma: Tensor, condition: Any) -> Tensor:
        """The estimate of x0 from x = x0 + sigma * noise. `sigma` is (B,)."""


def is_denoising(model: Any) -> bool:
    return all(callable(getattr(model, name, None)) for name in ("get_x0_and_condition", "denoise"))


def sigma_range(model: Any) -> tuple[float, float]:
    return float(getattr(model, "sigma_min", SIGMA_MIN)), float(getattr(model, "sigma_max", SIGMA_MAX))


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
