"""Space-filling curves, which put a cloud's voxels in an order that keeps neighbours close.

Each curve is a state machine that reads a voxel's octants from the coarsest down, and writes the digits of its place.
One table holds all four machines, three octants at a time, so a cloud is encoded in a few tensor operations.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")
MAX_DEPTH = 16

_OCTANTS_PER_STEP = 3
_STEP_BITS = 3 * _OCTANTS_PER_STEP
_STEP_MASK = (1 << _STEP_BITS) - 1


class _State(NamedTuple):
    """How the curve lies in the current cube."""

    is_hilbert: bool
    #: The cube's axis that plays each of the curve's, and whether it is mirrored.
    axes: tuple[int, ...]
    mirrored: tuple[int, ...] = (0, 0, 0)
    #: The last bit written, from which the Gray code goes on.
    parity: int = 0


def encode(voxels: Tensor, curve: str, depth: int, depths: Tensor | None = None) -> Tensor:
    """The place (N,) on `curve` of int64 `voxels` (N, 3), which lie below 2**`depth` <= 2**MAX_DEPTH.

    A Hilbert curve turns with the size of its cube, so `depths` (N,) may give each point a smaller one.
    """
    return encode_all(voxels, [curve], depth, depths)[0]


def encode_all(voxels: Tensor, curves: Sequence[str], depth: int, depths: Tensor | None = None) -> Tensor:
    """`encode` for several curves at once: (curves, N)."""
    steps = max(-(-depth // _OCTANTS_PER_STEP), 1)
    # A place's first digits depend on the first octants alone, so a smaller cube is padded with octants below it.
    padding = steps * _STEP_BITS - 3 * (depth if depths is None else depths)
    x, y, z = _spread_on(voxels.device).take(voxels).unbind(1)
    octants = z.add(y, alpha=2).add_(x, alpha=4) << padding
    table = _table_on(voxels.device)
    state = _start_states(tuple(curves), voxels.device)
    places = None
    for step in reversed(range(steps)):
        entries = table.take(state + (octants >> step * _STEP_BITS & _STEP_MASK))
        digits = entries & _STEP_MASK
        places = digits if places is None else digits.add(places, alpha=1 << _STEP_BITS)
        if step:
            state = entries - digits
    assert places is not None
    return places >> padding


@cache
def _spread_on(device: torch.device) -> Tensor:
    """Each coordinate with two zeros before every bit."""
    with torch.inference_mode(False):
        values = torch.arange(2**MAX_DEPTH, device="cpu")
        spread = torch.zeros_like(values)
        for bit in range(MAX_DEPTH):
            spread |= (values >> bit & 1) << 3 * bit
        return spread.to(device, non_blocking=True)


def _read_octant(state: _State, octant: int) -> tuple[int, _State]:
    """The digit that it writes, and the next state. For Hilbert: Skilling, "Programming the Hilbert curve", 2004."""
    bits = [(octant >> 2 - axis & 1) ^ flip for axis, flip in zip(state.axes, state.mirrored, strict=True)]
    if not state.is_hilbert:
        return 4 * bits[0] + 2 * bits[1] + bits[2], state
    axes = list(state.axes)
    mirrored = list(state.mirrored)
    parity = state.parity
    digit = 0
    for place, bit in enumerate(bits):
        if bit:
            mirrored[0] ^= 1
        else:
            axes[0], axes[place] = axes[place], axes[0]
            mirrored[0], mirrored[place] = mirrored[place], mirrored[0]
        parity ^= bit
        digit = 2 * digit + parity
    return digit, _State(True, tuple(axes), tuple(mirrored), parity)


@cache
def _table_on(device: torch.device) -> Tensor:
    """Entry `state << 9 | octants` is `next state << 9 | digits`. The first states are those of `CURVES`."""
    states = [_State("hilbert" in curve, (1, 0, 2) if "trans" in curve else (0, 1, 2)) for curve in CURVES]
    transitions = []
    for state in states:  # The list grows as states are met.
        for octant in range(8):
            digit, following = _read_octant(state, octant)
            if following not in states:
                states.append(following)
            transitions.append((digit, states.index(following)))
    with torch.inference_mode(False):
        digit_of, next_of = torch.tensor(transitions, device="cpu").view(len(states), 8, 2).unbind(2)
        digits = torch.zeros_like(digit_of[:, :1])
        current = torch.arange(len(states), device="cpu")[:, None]
        for _ in range(_OCTANTS_PER_STEP):
            digits = (8 * digits[:, :, None] + digit_of[current]).flatten(1)
            current = next_of[current].flatten(1)
        return (current << _STEP_BITS | digits).flatten().to(device, non_blocking=True)


@cache
def _start_states(curves: tuple[str, ...], device: torch.device) -> Tensor:
    for curve in curves:
        if curve not in CURVES:
            raise ValueError(f"order={curve!r} must be one of {', '.join(CURVES)}.")
    with torch.inference_mode(False):
        states = torch.tensor([[CURVES.index(curve) << _STEP_BITS] for curve in curves], device="cpu")
        return states.to(device, non_blocking=True)
