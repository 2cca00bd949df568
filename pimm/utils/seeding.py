"""Randomness is derived, never carried: every seed is a function of the run's seed, a purpose and a position."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_MASK = 2**63 - 1
_STRIDE = 0x1E3779B97F4A7C15  # Odd, so 2**32 consecutive positions differ in the 32 bits that torch keeps.

_accelerators: list[Any] = []  # Such as `torch.cuda`.


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and on every platform."""
    text = "\x1f".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") & _MASK


def seed_at(base: int, position: int) -> int:
    """The seed of one position under a derived `base`. Cheap enough to call for every sample."""
    return (base + position * _STRIDE) & _MASK


def derive_generator(*parts: int | str) -> torch.Generator:
    """A private CPU generator, which is what a background thread must draw from."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_host(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch on the CPU. Safe in a loader worker."""
    random.seed(seed)
    # NumPy and torch share one algorithm, so the same number would give them the same draws.
    np.random.seed((seed ^ 0x5BD1E995) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    """`seed_host`, and the generator of the device in use."""
    seed_host(seed)
    for accelerator in _accelerators:
        accelerator.manual_seed(seed)


def track_device(device: torch.device) -> None:
    """Make `seed_all` and `preserved_rng` cover this device, which must be the current one of its type."""
    _accelerators[:] = [] if device.type == "cpu" else [torch.get_device_module(device)]


@contextmanager
def preserved_rng() -> Iterator[None]:
    """Put the global generators back as they were, whatever the block draws or seeds."""
    owners = [torch, *_accelerators]
    python = random.getstate()
    numpy = np.random.get_state()
    states = [owner.get_rng_state() for owner in owners]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for owner, state in zip(owners, states, strict=True):
            owner.set_rng_state(state)


def has_drawn_since(seed: int) -> bool:
    """Whether any global generator has been used since `seed_all(seed)`. It leaves them as that call did."""
    current = _generator_states()
    seed_all(seed)
    return current != _generator_states()


def _generator_states() -> bytes:
    of_torch = [owner.get_rng_state().numpy() for owner in (torch, *_accelerators)]
    return pickle.dumps([random.getstate(), np.random.get_state(), of_torch])


def draws_random(user: object) -> bool:
    """Whether a dataset or a hook needs seeding. `draws_random = False` spares that.

    It is not inherited, since a subclass may draw where its base did not.
    """
    of_class = vars(type(user)).get("draws_random", True)
    return bool(getattr(user, "__dict__", {}).get("draws_random", of_class))
