"""The load-balancing loss of a mixture of experts (Switch Transformer, arXiv 2101.03961, equations 4 to 6).

transformers takes it over whatever shares a forward pass, so packs, accumulation and ranks would change it. Here it is
taken over each sample, which for a batch of one is the same.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pimm.utils.errors import ConfigError


class RouterLoss(NamedTuple):
    """A model's weight for the loss, and the number of experts that each token goes to."""

    coefficient: float
    experts_per_token: int

    def per_sample(self, logits: Sequence[Tensor], samples: Tensor, count: int) -> Tensor:
        """(count,), from each layer's (positions, experts) and each position's sample."""
        experts = logits[0].shape[-1]
        chosen = logits[0].new_zeros(len(samples), experts, dtype=torch.float32)
        chances = torch.zeros_like(chosen)
        for layer in logits:
            probabilities = layer.reshape(-1, experts).softmax(dim=-1)
            chosen += torch.zeros_like(chosen).scatter_(1, probabilities.topk(self.experts_per_token).indices, 1)
            chances = chances + probabilities
        members = (samples == torch.arange(count, device=samples.device)[:, None]).float()
        means = members / (members.sum(dim=1, keepdim=True) * len(logits))
        with torch.autocast(samples.device.type, enabled=False):
            return experts * ((means @ chosen) * (means @ chances)).sum(dim=1)


def find_router_loss(model: Any, probe: Callable[..., Any]) -> RouterLoss | None:
    """None for a model that has no such loss. `probe` runs the model on one short sample."""
    config = model.config.get_text_config()
    key = next((key for key in ("router_aux_loss_coef", "aux_loss_coef") if getattr(config, key, None)), None)
    if key is None:
        return None
    with torch.no_grad():
        outputs = probe(output_router_logits=True)
    logits = getattr(outputs, "router_logits", None)
    expected = getattr(outputs, "aux_loss", None)
    if not logits or not isinstance(expected, Tensor):
        return None
    loss = RouterLoss(getattr(config, key), getattr(config, "num_experts_per_tok", 1))
    samples = logits[0].new_zeros(logits[0].shape[:-1].numel(), dtype=torch.int64)
    if not torch.allclose(loss.per_sample(logits, samples, 1), expected.float(), rtol=0.02):
        raise ConfigError(f"{type(model).__name__} has a router loss of an unknown form. Set config=dict({key}=0).")
    return loss
