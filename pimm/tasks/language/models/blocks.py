"""The transformer layer of the small reference models. It leaves who attends to whom to its caller."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pimm.tasks.language.models.flops import TransformerShape
from pimm.utils.errors import ConfigError


def make_shape(width: int, depth: int, heads: int, kv_heads: int | None, mlp_width: int | None) -> TransformerShape:
    kv_heads = heads if kv_heads is None else kv_heads
    mlp_width = 3 * width if mlp_width is None else mlp_width
    if min(depth, heads, kv_heads) < 1:
        raise ConfigError(f"depth={depth}, heads={heads} and kv_heads={kv_heads} must each be at least 1.")
    if width % (2 * heads) or heads % kv_heads:
        raise ConfigError(f"width={width} must be a multiple of twice heads={heads}, and that of kv_heads={kv_heads}.")
    return TransformerShape(depth, width, heads, kv_heads, width // heads, mlp_width)


def rotary_angles(positions: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, (..., 1, head size / 2), of rotary position embedding (Su et al., 2021)."""
    rates = 10000.0 ** -(torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[..., None, None] * rates
    return angles.cos(), angles.sin()


class TransformerLayer(nn.Module):
    """Pre-norm attention and a gated MLP, split around the attention itself."""

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.shape = shape
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.qkv = nn.Linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size, bias=False)
        self.out = nn.Linear(shape.heads * shape.head_size, shape.width, bias=False)
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-6)
        self.up = nn.Linear(shape.width, 2 * shape.mlp_width, bias=False)
        self.down = nn.Linear(shape.mlp_width, shape.width, bias=False)

    def project(self, x: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, each (..., heads, head size), of `x` (..., width)."""
        heads = self.shape.heads
        kv_heads = self.shape.kv_heads
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.shape.head_size))
        turning, value = qkv.split([heads + kv_heads, kv_heads], dim=-2)
        first, second = turning.chunk(2, dim=-1)
        cos, sin = angles
        turned = torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(value.dtype)
        query, key = turned.split([heads, kv_heads], dim=-2)
        return query, key, value

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from its input and the attention's result."""
        x = x + self.out(attended.flatten(-2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)
