"""Applies an augment function under a seed of its own, and knows how many copies it makes where that can be known."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pimm.datasets.replay import augment
from pimm.utils.seeding import derive_generator, derive_seed, seed_host

# The arguments whose product is the number of copies.
_FACTORS: dict[Any, tuple[str, ...]] = {
    augment.duplicate_batches: ("n",),
    augment.duplicate_batches_random: ("n",),
    augment.generate_multiple_image_batches: ("nh", "nw"),
    augment.generate_multiple_video_batches: ("nt", "nh", "nw"),
}


class Copier:
    """`factor` is the mean number of copies, or None. `copies` states it for a function that is not one of ours."""

    def __init__(self, function: Callable[..., Any], copies: int | None = None) -> None:
        self.function = function
        self.factor: float | None = copies
        self.takes_generator = False
        with suppress(TypeError, ValueError):
            self.takes_generator = "generator" in inspect.signature(function).parameters
        target, given = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
        names = next((names for known, names in _FACTORS.items() if known is target), ())
        self._is_ours = bool(names) and all(name in given for name in names)
        if names:  # A batch is copied when it is served, so the cache can hold views.
            self.function = partial(function, share=True)
        self._is_rounded = self._is_ours and target is augment.duplicate_batches_random
        if copies is not None:
            augment.check_count("copies", copies)
        if self._is_ours:
            for name in () if self._is_rounded else names:
                augment.check_count(name, given[name])
            self.factor = math.prod(given[name] for name in names)
            if not 0 < self.factor < math.inf:
                raise ValueError(f"n={self.factor} must be above 0.")
            if copies not in (None, self.factor):
                raise ValueError(f"copies={copies} contradicts the function, which makes {self.factor}. Leave it out.")
        #: Whether it may draw from the global generators, which a background thread must not.
        self.needs_globals = not (self.takes_generator or self._is_ours)

    def total(self, batches: int) -> int | None:
        """The number of copies of the first so many batches."""
        return None if self.factor is None else math.floor(round(batches * self.factor, 6))

    def __call__(self, batch: Any, seed: int, rank: int, epoch: int, number: int, batches: int | None) -> list[Any]:
        """The copies of batch `number` in a pass of `batches`. With `needs_globals`, it seeds the global generators."""
        if self._is_rounded:
            # Rounding the running total keeps the count equal on all ranks, and that of a pass equal in all passes.
            turn = (number + derive_seed(seed, "replay rounding", epoch)) % (batches or 2**20)
            return augment.duplicate_batches(batch, (self.total(turn + 1) or 0) - (self.total(turn) or 0), share=True)
        position = (seed, "replay augment", rank, epoch, number)
        if self.needs_globals:
            seed_host(derive_seed(*position))
        extra = {"generator": derive_generator(*position)} if self.takes_generator else {}
        copies = self.function(batch, **extra)
        if not isinstance(copies, list | tuple) and not inspect.isgenerator(copies):
            raise TypeError(f"The function must return a list of batches, and it returned a {type(copies).__name__}.")
        copies = list(copies)
        if self.factor not in (None, len(copies)):
            raise ValueError(f"The function returned {len(copies)} batches, and copies={self.factor}.")
        return copies
