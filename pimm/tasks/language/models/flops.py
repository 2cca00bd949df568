"""Counts a transformer's floating-point operations, and knows what some devices can do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from pimm.utils.errors import ConfigError

# Dense TFLOP/s in bf16 and fp16. The first entry whose words are all in the device's name counts.
_PEAKS = (("H100 PCIe", 756), ("H100 NVL", 835), ("H200 NVL", 835), ("H100", 989), ("H200", 989), ("A100", 312))


@dataclass(frozen=True)
class TransformerShape:
    """The sizes from which a transformer's FLOPs follow. `SequencePackingPadding` reads a model's `transformer_shape`.

    `vocab_size` is the width of the output head, if it has one. `trained_layers` and `trained_head` are the shares of
    their weights that are not frozen.
    """

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    gated_mlp: bool = True
    vocab_size: int = 0
    trained_layers: float = 1.0
    trained_head: float = 1.0

    def __post_init__(self) -> None:
        for name in ("layers", "width", "heads", "kv_heads", "head_size", "mlp_width"):
            if getattr(self, name) < 1:
                raise ConfigError(f"{name}={getattr(self, name)} must be at least 1.")
        for name in ("trained_layers", "trained_head"):
            if not 0 <= getattr(self, name) <= 1:
                raise ConfigError(f"{name}={getattr(self, name)} must be a share, from 0 to 1.")

    def forward_flops(self, und_lengths: Sequence[int], gen_lengths: Sequence[int] = ()) -> int:
        """The FLOPs of the layers alone on these samples. By convention the causal part is not halved."""
        return sum(self._layer_flops(und_lengths, gen_lengths))

    def training_flops(self, und_lengths: Sequence[int], gen_lengths: Sequence[int], predicted: float) -> float:
        """Forward and backward, with the head run on `predicted` tokens.

        A product with a weight is taken again for its input's gradient, and once more if that weight trains.
        """
        weights, attention = self._layer_flops(und_lengths, gen_lengths)
        head = 2 * self.width * self.vocab_size * predicted
        return weights * (2 + self.trained_layers) + 3 * attention + head * (2 + self.trained_head)

    def _layer_flops(self, und_lengths: Sequence[int], gen_lengths: Sequence[int]) -> tuple[int, int]:
        samples = list(zip(und_lengths, gen_lengths or [0] * len(und_lengths), strict=True))
        projections = 2 * self.width * self.head_size * (2 * self.heads + 2 * self.kv_heads)
        mlp = (6 if self.gated_mlp else 4) * self.width * self.mlp_width
        tokens = sum(und + gen for und, gen in samples)
        pairs = sum(und * und + gen * (und + gen) for und, gen in samples)
        return self.layers * (projections + mlp) * tokens, self.layers * 4 * self.heads * self.head_size * pairs


def peak_flops(device: torch.device) -> float | None:
    """The device's FLOP/s in half precision, if known."""
    if device.type != "cuda":
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    return next((peak * 1e12 for name, peak in _PEAKS if set(name.split()) <= words), None)
