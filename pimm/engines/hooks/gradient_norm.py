"""Logs the size of the gradient."""

import torch

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.parallel.dtensors import whole_norms
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class GradientNormLogger(HookBase):
    """Logs `grad_norm/total`, the norm of the whole step's gradient before clipping.

    Args:
        norm_type: The p of the norm. `float("inf")` is the largest entry.
        log_per_layer: Adds `grad_norm/layers/<name>` for each parameter.
        log_frequency: The steps between two values.
        prefix: Takes the place of `grad_norm` in the tags.
    """

    draws_random = False

    def __init__(
        self, norm_type: float = 2.0, log_per_layer: bool = False, log_frequency: int = 1, prefix: str = "grad_norm"
    ) -> None:
        if not norm_type > 0:
            raise ConfigError(f"norm_type={norm_type} must be above 0. float('inf') is the largest entry.")
        if log_frequency < 1:
            raise ConfigError(f"log_frequency={log_frequency} must be at least 1.")
        self.norm_type = float(norm_type)
        self.log_per_layer = log_per_layer
        self.log_frequency = log_frequency
        self.prefix = prefix

    def before_train(self) -> None:
        self._parameters = dict(self.trainer.module.named_parameters())

    def after_backward(self) -> None:
        if (self.trainer.global_step + 1) % self.log_frequency == 0:
            self._log()

    def rehearse(self) -> None:
        self._log()

    def _log(self) -> None:
        grads = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        if not grads:
            return
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads.values()]
        norms = whole_norms(dense, self.norm_type)
        values = {f"{self.prefix}/total": torch.linalg.vector_norm(norms, self.norm_type)}
        if self.log_per_layer:
            values |= {f"{self.prefix}/layers/{name}": norm for name, norm in zip(grads, norms, strict=True)}
        self.trainer.log(values)
