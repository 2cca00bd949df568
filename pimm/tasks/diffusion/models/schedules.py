"""The noise schedules of diffusers, restated for x = x0 + σ·ε, which is how the hooks and the sampler see every model.

A schedule gives the factors of D(x, σ) = c_skip·x + c_out·net(c_in·x, c_noise), as in table 1 of arXiv 2206.00364. The
squared error of D over c_out² is then the usual loss: that of the network against ε, v or the velocity.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.draws import SampleDraws, upload
from pimm.tasks.diffusion.models.protocol import SIGMA_MAX, SIGMA_MIN
from pimm.utils.errors import ConfigError

_LEAST_SIGNAL = 2**-24  # What diffusers' Euler scheduler puts in place of a last step with no signal at all.
_PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")


class Scaling(NamedTuple):
    """The four factors of D(x, σ), each in the shape of σ. `c_noise` is the network's timestep."""

    c_skip: Tensor
    c_out: Tensor
    c_in: Tensor
    c_noise: Tensor


class Schedule(Protocol):
    """How a network is scaled at each noise level, and at which levels it trains."""

    sigma_min: float
    sigma_max: float
    #: The bound to which the scheduler clips its estimate of x0, or None.
    clip: float | None

    def scalings(self, sigma: Tensor) -> Scaling: ...

    def draw(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        """A noise level for each sample of latents with this shape, on the host."""


class DiscreteSchedule:
    """DDPM's table of timesteps (arXiv 2006.11239), drawn uniformly. Between two of them, time is linear in log σ."""

    def __init__(self, alphas_cumprod: Tensor, prediction_type: str, clip: float | None = None) -> None:
        if prediction_type not in _PREDICTION_TYPES:
            raise ConfigError(f"The scheduler's prediction_type={prediction_type!r} is not one that pimm trains.")
        signal = alphas_cumprod.float().clone()
        if not 0 < signal[-1] < signal[-2]:  # Zero terminal SNR. σ must stay finite, and keep rising.
            signal[-1] = min(_LEAST_SIGNAL, signal[-2].item() / 4)
        self.sigmas = ((1 - signal) / signal).sqrt()
        self.sigma_min = self.sigmas[0].item()
        self.sigma_max = self.sigmas[-1].item()
        self.prediction_type = prediction_type
        self.clip = clip
        self._device_sigmas = self.sigmas

    def _timestep(self, sigma: Tensor) -> Tensor:
        if self._device_sigmas.device != sigma.device:
            self._device_sigmas = upload(self.sigmas, sigma.device)
        table = self._device_sigmas
        below = torch.searchsorted(table, sigma.contiguous(), right=True) - 1
        below = below.clamp(0, len(table) - 2)
        fraction = (sigma / table[below]).log() / (table[below + 1] / table[below]).log()
        return below + fraction.clamp(0, 1)

    def scalings(self, sigma: Tensor) -> Scaling:
        c_in = (1 + sigma**2).rsqrt()
        timestep = self._timestep(sigma)
        if self.prediction_type == "epsilon":
            return Scaling(torch.ones_like(sigma), -sigma, c_in, timestep)
        if self.prediction_type == "v_prediction":
            return Scaling(c_in**2, -sigma * c_in, c_in, timestep)
        return Scaling(torch.zeros_like(sigma), torch.ones_like(sigma), c_in, timestep)

    def draw(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        timesteps = (draws.uniform("noise level") * len(self.sigmas)).long()
        return self.sigmas[timesteps]


class FlowSchedule:
    """Rectified flow at t = σ/(1+σ). Training draws t from a logit-normal distribution (arXiv 2403.03206).

    Shifting t to shift·t / (1 + (shift − 1)·t) multiplies σ by `shift`. The network takes t times `time_scale`.
    """

    clip: float | None = None

    def __init__(self, shift: float, time_scale: float) -> None:
        self.shift = shift
        self.time_scale = time_scale
        self.sigma_min = shift * SIGMA_MIN
        self.sigma_max = shift * SIGMA_MAX

    def scalings(self, sigma: Tensor) -> Scaling:
        return flow_scalings(sigma, self.time_scale)

    def draw(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        return self.shift * draws.normal("noise level").exp()

    def draw_between(self, draws: SampleDraws, low: float, high: float) -> Tensor:
        """From the same distribution, cut to the noise levels between `low` and `high`."""
        bounds = torch.tensor([low, high], dtype=torch.float64)
        first, last = torch.special.ndtr((bounds / self.shift).log())
        quantile = first + (last - first) * draws.uniform("noise level")
        return self.shift * torch.special.ndtri(quantile).exp()


class SizeShiftedSchedule(FlowSchedule):
    """Rectified flow whose shift grows with the tokens of an image, as under `use_dynamic_shifting`.

    `config` is the scheduler's, and a token covers `patch` × `patch` latents.
    """

    def __init__(self, config: Mapping[str, Any], patch: int) -> None:
        self.config = config
        self.patch = patch
        super().__init__(self._shift_at(config["max_image_seq_len"]), config["num_train_timesteps"])

    def _shift_at(self, tokens: int) -> float:
        config = self.config
        slope = (config["max_shift"] - config["base_shift"]) / (
            config["max_image_seq_len"] - config["base_image_seq_len"]
        )
        mu = config["base_shift"] + slope * (tokens - config["base_image_seq_len"])
        return mu if config.get("time_shift_type") == "linear" else math.exp(mu)

    def draw(self, draws: SampleDraws, shape: torch.Size) -> Tensor:
        tokens = shape[-2] * shape[-1] // self.patch**2
        return self._shift_at(tokens) * draws.normal("noise level").exp()


def flow_scalings(sigma: Tensor, time_scale: float = 1.0) -> Scaling:
    """The factors of rectified flow, for a network that predicts the velocity ε − x0."""
    time = sigma / (1 + sigma)
    signal = 1 / (1 + sigma)
    return Scaling(signal, -time, signal, time_scale * time)


def schedule_of(scheduler: Any, shift: float | None = None, patch: int | None = None) -> Schedule:
    """The schedule that a scheduler of diffusers samples along.

    `shift` replaces a flow schedule's shift. `patch` is the side of a token, for a shift that follows the image's size.
    """
    config = scheduler.config
    name = type(scheduler).__name__
    if name.startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction":
        if shift is None and config.get("use_dynamic_shifting"):
            if patch is None:
                raise ConfigError(f"{name} chooses its shift by the size of each sample. Set model.shift for yours.")
            return SizeShiftedSchedule(config, patch)
        key = "shift" if name.startswith("FlowMatch") else "flow_shift"
        return FlowSchedule(shift or config.get(key, 1.0), config.num_train_timesteps)
    if shift is not None:
        raise ConfigError(f"shift={shift} concerns flow matching, which {name} does not do. Remove it.")
    if not hasattr(scheduler, "alphas_cumprod"):
        raise ConfigError(f"pimm cannot read a noise schedule from {name}. Define read_schedule in its family.")
    clip = config.get("clip_sample_range", 1.0) if config.get("clip_sample") else None
    return DiscreteSchedule(scheduler.alphas_cumprod, config.get("prediction_type", "epsilon"), clip)
