"""Counts a transformer's floating-point operations, and knows what some devices can do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pimm.utils.errors import ConfigError

# Dense TFLOP/s in bf16 and fp16. The first entry whose words are all in the device's name counts.
_PEAKS = (("H100 PCIe", 756), ("H100 NVL", 835), ("H200 NVL", 835), ("H100", 989), ("H200", 989), ("A100", 312))


@dataclass(frozen=True)
class TransformerShape:
    """A model that has one as its `transformer_shape` gets its FLOPs logged by `SequencePackingPadding`."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    gated_mlp: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "gated_mlp" and value < 1:
                raise ConfigError(f"{name}={value} must be at least 1.")

    def forward_flops(self, und_lengths: Sequence[int], gen_lengths: Sequence[int] = ()) -> int:
        """Of the layers alone, on the real tokens of these samples. By convention the causal part is not halved.

        The backward pass takes twice as many.
        """
        samples = list(zip(und_lengths, gen_lengths or [0] * len(und_lengths), strict=True))
        projections = 2 * self.width * self.head_size * (2 * self.heads + 2 * self.kv_heads)
        mlp = (6 if self.gated_mlp else 4) * self.width * self.mlp_width
        tokens = sum(und + gen for und, gen in samples)
        pairs = sum(und * und + gen * (und + gen) for und, gen in samples)
        return self.layers * ((projections + mlp) * tokens + 4 * self.heads * self.head_size * pairs)


def peak_flops(device: torch.device) -> float | None:
    """The device's FLOP/s in half precision, if known."""
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split()) if device.type == "cuda" else set()
    return next((peak * 1e12 for name, peak in _PEAKS if set(name.split()) <= words), None)
