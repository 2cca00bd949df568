"""A language model's loss at its supervised positions alone, a chunk at a time, so that no pack's logits ever exist.

The model runs as usual, but the input of its output layer is taken aside, and that layer gets a single row.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pimm.tasks.language.models.host import eager

logger = logging.getLogger("pimm")

_LOGITS_AT_ONCE = 2**24
_FEWEST_ROWS = 256  # Under this, reading the weights costs more than multiplying by them.


class OutputHead:
    """The output layer of a transformers `model`, with what the model does to its result.

    `probe` runs the model on a few tokens. Where the logits are not what is expected of the layer, the model's own are
    used, whole.
    """

    def __init__(self, model: Any, probe: Callable[[], Any]) -> None:
        config = model.config.get_text_config()
        self.layer = model.get_output_embeddings()
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap = getattr(config, "final_logit_softcapping", None)
        self._taken: list[Tensor] | None = None
        if self.layer is not None and self._is_understood(probe):
            self.layer.register_forward_pre_hook(self._take)
        else:
            logger.warning(f"{type(model).__name__} has an unusual output layer, so its logits are computed whole.")
            self.layer = None
            self.scale = 1
            self.cap = None

    def _is_understood(self, probe: Callable[[], Any]) -> bool:
        given = []

        def give_large_values(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            given.append(torch.linspace(-90, 90, output.numel()).to(output).view_as(output))
            return given[-1].clone()

        with self.layer.register_forward_hook(give_large_values), torch.no_grad():
            logits = probe().logits
        if len(given) != 1 or given[0].shape != logits.shape:
            return False
        return torch.allclose(self._finish(given[0]).float(), logits.float(), rtol=4 * torch.finfo(given[0].dtype).eps)

    def _take(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if self._taken is None:
            return None
        self._taken.append(inputs[0])
        return (inputs[0][:1, :1].detach(),)

    def _finish(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits

    def run(self, model: nn.Module, **inputs: Any) -> tuple[Tensor, Any]:
        """What `logits` and `loss` take, as (rows, positions, width), and the model's other outputs."""
        taken: list[Tensor] = []
        self._taken = taken
        try:
            outputs = model(**inputs)
        finally:
            self._taken = None
        hidden = outputs.logits if self.layer is None else taken[0]
        return hidden, outputs

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden if self.layer is None else self._finish(self.layer(hidden))

    @eager
    def loss(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the cross-entropies of `hidden`, (positions, width)."""
        if type(self.layer) is nn.Linear and self.scale == 1 and self.cap is None:
            return _LinearCrossEntropy.apply(hidden, self.layer.weight, self.layer.bias, labels, weights)
        return (self.cross_entropies(hidden, labels) * weights).sum()

    @eager
    def cross_entropies(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Each position's cross-entropy. Backward computes each chunk's logits again."""
        chunks = zip(hidden.split(_FEWEST_ROWS), labels.split(_FEWEST_ROWS), strict=True)
        return torch.cat([checkpoint(self._cross_entropies, *chunk, use_reentrant=False) for chunk in chunks])

    def _cross_entropies(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(hidden).float(), labels, reduction="none")

    @eager
    def score(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's cross-entropy, and whether its label is not the first choice."""
        losses = []
        is_wrong = []
        for rows, targets in zip(hidden.split(_FEWEST_ROWS), labels.split(_FEWEST_ROWS), strict=True):
            logits = self.logits(rows).float()
            losses.append(functional.cross_entropy(logits, targets, reduction="none"))
            is_wrong.append(logits.argmax(dim=-1) != targets)
        return torch.cat(losses), torch.cat(is_wrong)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, which saves computing them twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor) -> Any:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        matrix = weight.to(dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if ctx.needs_input_grad[2] else None
        size = max(_LOGITS_AT_ONCE // len(weight), _FEWEST_ROWS)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            rows = hidden[chunk].to(dtype)
            targets = labels[chunk, None]
            factors = weights[chunk, None].float()
            log_p = functional.linear(rows, matrix, bias).log_softmax(dim=-1, dtype=torch.float32)
            total -= (log_p.gather(1, targets) * factors).sum()
            d_logits = log_p.exp_().mul_(factors).scatter_add_(1, targets, -factors)
            if d_bias is not None:
                d_bias += d_logits.sum(dim=0)
            d_logits = d_logits.to(dtype)
            d_hidden[chunk] = d_logits @ matrix
            if d_weight is not None and dtype == torch.float32:
                d_weight.addmm_(d_logits.T, rows)
            elif d_weight is not None:
                d_weight += d_logits.T @ rows
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> Any:
        d_hidden, d_weight, d_bias = (None if gradient is None else gradient * factor for gradient in ctx.saved_tensors)
        return d_hidden, d_weight, d_bias, None, None
