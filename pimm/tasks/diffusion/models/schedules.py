"""The noise schedules of diffusers, restated for x = x0 + σ·ε, which is how the hooks and the sampler see every model.

A schedule gives the factors of D(x, σ) = c_skip·x + c_out·net(c_in·x, c_noise), as in table 1 of arXiv 2206.00364. The
squared error of D over c_out² is then the usual loss: that of the network against ε, v or the velocity.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from pimm.tasks.diffusion.models.denoiser import Scaling
from pimm.tasks.diffusion.models.protocol import SIGMA_MAX, SIGMA_MIN
from pimm.utils.errors import ConfigError

_LEAST_SIGNAL = 2**-24  # What diffusers' Euler scheduler puts in place of a last step with no signal at all.


class Schedule(Protocol):
    sigma_min: float
    sigma_max: float
    #: The bound to which the scheduler clips its estimate of x0, or None.
    clip: float | None

    def scalings(self, sigma: Tensor) -> Scaling:
        """The four factors, each in the shape of `sigma`. `c_noise` is the network's timestep."""

    def draw(self, count: int, device: torch.device) -> Tensor:
        """Noise levels to train on."""


class DiscreteSchedule:
    """DDPM's table of timesteps (arXiv 2006.11239), drawn uniformly. Between two of them, time is linear in log σ."""

    def __init__(self, alphas_cumprod: Tensor, prediction_type: str, clip: float | None = None) -> None:
        if prediction_type not in ("epsilon", "v_prediction", "sample"):
            raise ConfigError(f"The scheduler's prediction_type={prediction_type!r} is not one that pimm trains.")
        signal = alphas_cumprod.float().clamp(min=_LEAST_SIGNAL)
        self.sigmas = ((1 - signal) / signal).sqrt()
        self.sigma_min, self.sigma_max = self.sigmas[0].item(), self.sigmas[-1].item()
        self.prediction_type, self.clip = prediction_type, clip

    def _on(self, device: torch.device) -> Tensor:
        self.sigmas = self.sigmas.to(device)
        return self.sigmas

    def _timestep(self, sigma: Tensor) -> Tensor:
        table = self._on(sigma.device)
        below = (torch.searchsorted(table, sigma.contiguous(), right=True) - 1).clamp(0, len(table) - 2)
        return below + ((sigma / table[below]).log() / (table[below + 1] / table[below]).log()).clamp(0, 1)

    def scalings(self, sigma: Tensor) -> Scaling:
        c_in, one, time = (1 + sigma**2).rsqrt(), torch.ones_like(sigma), self._timestep(sigma)
        if self.prediction_type == "epsilon":
            return Scaling(one, -sigma, c_in, time)
        if self.prediction_type == "v_prediction":
            return Scaling(c_in**2, -sigma * c_in, c_in, time)
        return Scaling(0 * one, one, c_in, time)

    def draw(self, count: int, device: torch.device) -> Tensor:
        return self._on(device)[torch.randint(len(self.sigmas), (count,), device=device)]


class FlowSchedule:
    """Rectified flow at t = σ/(1+σ). Training draws t from a logit-normal distribution (arXiv 2403.03206).

    Shifting t to shift·t / (1 + (shift − 1)·t) multiplies σ by `shift`. The network takes t times `time_scale`.
    """

    clip: float | None = None

    def __init__(self, shift: float, time_scale: float) -> None:
        self.shift, self.time_scale = shift, time_scale
        self.sigma_min, self.sigma_max = shift * SIGMA_MIN, shift * SIGMA_MAX

    def scalings(self, sigma: Tensor) -> Scaling:
        time = sigma / (1 + sigma)
        return Scaling(1 / (1 + sigma), -time, 1 / (1 + sigma), self.time_scale * time)

    def draw(self, count: int, device: torch.device) -> Tensor:
        return self.shift * torch.randn(count, device=device).exp()


def schedule_of(scheduler: Any, shift: float | None = None) -> Schedule:
    """The schedule that a scheduler of diffusers samples along. `shift` replaces a flow schedule's own."""
    config, name = scheduler.config, type(scheduler).__name__
    if name.startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction":
        if shift is None and config.get("use_dynamic_shifting"):
            raise ConfigError(f"{name} chooses its shift by the size of each sample. Set model.shift for yours.")
        own = config.get("shift" if name.startswith("FlowMatch") else "flow_shift", 1.0)
        return FlowSchedule(shift or own, config.num_train_timesteps)
    if shift is not None:
        raise ConfigError(f"shift={shift} concerns flow matching, which {name} does not do. Remove it.")
    if not hasattr(scheduler, "alphas_cumprod"):
        raise ConfigError(f"pimm cannot read a noise schedule from {name}. Define read_schedule in its family.")
    clip = config.get("clip_sample_range", 1.0) if config.get("clip_sample") else None
    return DiscreteSchedule(scheduler.alphas_cumprod, config.get("prediction_type", "epsilon"), clip)
