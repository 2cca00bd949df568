"""Keeps a sequence's rotary embedding independent of its batch.

LongRoPE and dynamic RoPE choose their frequencies by the longest position in the call. Here each sequence gets those
that it would get alone.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pimm.tasks.language.models.host import eager, to_device


class LengthDependentRope:
    """The rotary modules of `model` whose frequencies depend on the length. It is false if there are none."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if _depends_on_length(module)]
        #: (rows, positions), during a call: the length of the sequence that each position is in, or 0 in padding.
        self.lengths: np.ndarray | None = None
        for module in self._modules:
            module.register_forward_hook(self._by_length, with_kwargs=True)

    def __bool__(self) -> bool:
        return bool(self._modules)

    def forget_lengths(self) -> None:
        """Make dynamic RoPE start from its original frequencies, as in a model that was just loaded."""
        self.lengths = None
        for module in self._modules:
            device = next(module.buffers()).device
            layer_types = list(module.rope_type) if isinstance(module.rope_type, dict) else []
            for extra in [[layer_type] for layer_type in layer_types] or [[]]:
                module(torch.zeros(1, device=device), torch.zeros(1, 1, dtype=torch.int64, device=device), *extra)

    @eager
    def _by_length(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if self.lengths is None:
            return output
        options = dict(kwargs)
        x, positions, *others = args if len(args) > 1 else (*args, options.pop("position_ids"))
        scaled_lengths = np.where(self.lengths > _unscaled_length(module), self.lengths, 0)
        for length in np.unique(scaled_lengths):
            is_chosen = to_device((scaled_lengths == length) & (self.lengths > 0), positions.device)
            # A short call makes dynamic RoPE forget the longest length that it has seen.
            module.forward(x, torch.zeros_like(positions), *others, **options)
            chosen: tuple[Tensor, ...] = module.forward(x, positions * is_chosen, *others, **options)
            output = tuple(torch.where(is_chosen[..., None], new, old) for new, old in zip(chosen, output, strict=True))
        return output


def _depends_on_length(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))  # One name, or a dict of them by type of layer.
    return "dynamic" in kinds or "longrope" in kinds


def _unscaled_length(module: Any) -> int:
    """Up to this length, all sequences get the same frequencies."""
    parameters = module.config.rope_parameters
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    limit = module.config.max_position_embeddings
    return min(limit, *(entry.get("original_max_position_embeddings") or limit for entry in by_layer_type))
