"""Space-filling curves, which put a cloud's voxels in an order that keeps neighbours close."""

import torch
from torch import Tensor

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")

# Each step moves half of the bits apart, until two zeros follow every one of 21 bits.
_SPREADS = (
    (32, 0x001F00000000FFFF),
    (16, 0x001F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def encode(voxels: Tensor, curve: str, depth: int, own_depth: Tensor | None = None) -> Tensor:
    """The place (N,) on `curve` of int64 `voxels` (N, 3), which lie below 2**`depth`.

    A Hilbert curve turns with the size of its cube, so `own_depth` (N,) may give each point a smaller one.
    """
    if curve not in CURVES:
        raise ValueError(f"order={curve!r} must be one of {', '.join(CURVES)}.")
    x, y, z = voxels.unbind(1)
    axes = [y, x, z] if curve.endswith("-trans") else [x, y, z]
    return _interleave(axes) if curve.startswith("z") else _hilbert(axes, depth, own_depth)


def _interleave(axes: list[Tensor]) -> Tensor:
    bits = torch.stack(axes)
    for shift, mask in _SPREADS:
        bits = (bits | bits << shift) & mask
    return bits[0] << 2 | bits[1] << 1 | bits[2]


def _hilbert(axes: list[Tensor], depth: int, own_depth: Tensor | None) -> Tensor:
    """Skilling's method ("Programming the Hilbert curve", 2004), without branches."""
    for bit in range(depth - 1, 0, -1):
        below = (1 << bit) - 1 if own_depth is None else (own_depth > bit) * ((1 << bit) - 1)
        for axis in range(3):
            inverted = (axes[axis] >> bit & 1) * below
            axes[0] = axes[0] ^ inverted
            if axis:
                exchanged = (axes[0] ^ axes[axis]) & (below - inverted)
                axes[0], axes[axis] = axes[0] ^ exchanged, axes[axis] ^ exchanged
    code = _interleave(axes)
    for shift in (1, 2, 4, 8, 16, 32):  # From a Gray code to its number.
        code = code ^ code >> shift
    return code
