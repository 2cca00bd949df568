"""What makes a model a denoising model, to the datasets, the hooks and the sampler."""

from copy import copy
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

SIGMA_MIN = 0.002
SIGMA_MAX = 80.0
#: The batch key that fixes how many latent frames of each clip are given.
GIVEN_FRAMES = "num_conditional_frames"
#: The name of a run's record of the clips that it trains on, for `pimm predict`.
CLIP_RECORD = "diffusion_clip"


class Denoising(Protocol):
    """A model that estimates clean data from noisy data. It needs these two methods.

    It may also have those of the other protocols here, and these attributes:

    - `sigma_min` and `sigma_max`, by default 0.002 and 80;
    - `trained_sigmas`, the part of that range in which it trains;
    - `input_caption_key`, the batch key of its captions, by default "ai_caption";
    - `takes_text`, which is False if it reads no captions.
    """

    def get_x0_and_condition(self, batch: Any) -> tuple[Tensor, Any]:
        """The clean data (B, ...) and whatever `denoise` takes as its condition, with none of it dropped."""

    def denoise(self, x: Tensor, sigma: Tensor, condition: Any) -> Tensor:
        """The estimate of x0 from x = x0 + sigma * noise. `sigma` is (B,)."""


class CosmosDenoising(Protocol):
    """A denoising model as NVIDIA Cosmos writes it. Its range of noise levels is in `sde`."""

    def get_data_and_condition(self, batch: Any) -> tuple[Tensor, Tensor, Any]:
        """The pixels, x0 and the condition."""

    def denoise(self, x: Tensor, sigma: Tensor, condition: Any) -> Any:
        """A result with `.x0`."""


Denoiser = Denoising | CosmosDenoising


@runtime_checkable
class DropsCondition(Protocol):
    """A denoiser that can be sampled with classifier-free guidance."""

    def drop_condition(self, condition: Any) -> Any:
        """The unconditional counterpart of `condition`."""


@runtime_checkable
class EmbedsGuidance(Protocol):
    """A denoiser that may have been distilled to take the guidance as an input."""

    def embed_guidance(self, condition: Any, guidance: float) -> Any | None:
        """The condition that gives this guidance in one pass, or None if it takes two."""


@runtime_checkable
class DecodesLatents(Protocol):
    """A denoiser whose x0 is not the picture itself."""

    def decode(self, x0: Tensor) -> Tensor:
        """Pixels from -1 to 1."""


class ClipRules(NamedTuple):
    """The clips that a model takes, in pixels. An image is a clip of one frame."""

    #: The frames are 1 plus a multiple of this.
    frame_step: int = 1
    #: Height and width are multiples of this.
    side_step: int = 1
    #: The first frames that the model is given in validation and in the grids.
    given_frames: int = 0
    #: Whether it makes a clip only from a first frame, and not from text alone.
    needs_first_frame: bool = False
    least_frames: int = 1
    takes_video: bool = True

    def problem_with(self, frames: int, height: int, width: int) -> str | None:
        """What is wrong with a clip of this size, in words that follow the model's name."""
        if frames > 1 and not self.takes_video:
            return f"makes images, and the clips have {frames} frames. Set num_video_frames=1."
        if frames < self.least_frames:
            return f"continues a first frame, so it needs clips of at least {self.least_frames} frames."
        if extra := (frames - 1) % self.frame_step:
            return f"takes clips of {frames - extra} or {frames - extra + self.frame_step} frames, not {frames}."
        if height % self.side_step or width % self.side_step:
            return f"needs sides that are multiples of {self.side_step}, not {height} x {width}."
        return None


@runtime_checkable
class StatesClipRules(Protocol):
    """A denoiser that does not take clips of any size."""

    def clip_rules(self) -> ClipRules: ...


def clip_rules_of(model: object) -> ClipRules:
    return model.clip_rules() if isinstance(model, StatesClipRules) else ClipRules()


def is_denoising(model: object) -> bool:
    """Whether the hooks and the sampler can work with `model`, in our form or in Cosmos's."""
    has_data = hasattr(model, "get_x0_and_condition") or hasattr(model, "get_data_and_condition")
    return has_data and callable(getattr(model, "denoise", None))


def x0_and_condition(model: Any, batch: Any) -> tuple[Tensor, Any]:
    """The clean data and the condition, from a denoiser of either form."""
    if hasattr(model, "get_x0_and_condition"):
        return model.get_x0_and_condition(batch)
    # Cosmos normalises the pixels in the dict that it is given, which may be the trainer's.
    _, x0, condition = model.get_data_and_condition(copy(batch))
    return x0, condition


def estimate_x0(model: Denoiser, x: Tensor, sigma: Tensor, condition: Any) -> Tensor:
    result = model.denoise(x, sigma, condition)
    return result if isinstance(result, Tensor) else result.x0


def to_pixels(model: object, x0: Tensor) -> Tensor:
    return model.decode(x0) if isinstance(model, DecodesLatents) else x0


def sigma_range(model: object) -> tuple[float, float]:
    """The lowest and the highest noise level of sampling."""
    has_range = hasattr(model, "sigma_min") or hasattr(model, "sigma_max")
    owner = model if has_range else getattr(model, "sde", None)
    return float(getattr(owner, "sigma_min", SIGMA_MIN)), float(getattr(owner, "sigma_max", SIGMA_MAX))


def validation_sigmas(model: object, count: int) -> list[float]:
    """`count` noise levels, evenly spaced in log sigma, from above the lowest that trains up to the highest."""
    low, high = getattr(model, "trained_sigmas", None) or sigma_range(model)
    return [low * (high / low) ** (level / count) for level in range(1, count + 1)]


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """`values` (B,), shaped to broadcast over the samples of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))
