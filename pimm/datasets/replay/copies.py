"""Applies an augment function under a seed of its own, and knows how many copies it makes where that can be known."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pimm.datasets.replay import augment
from pimm.utils.seeding import derive_generator, derive_seed, seed_host

Augment = Callable[..., Any]

#: For each of pimm's functions, the arguments whose product is its number of copies.
_FACTORS: dict[Augment, tuple[str, ...]] = {
    augment.duplicate_batches: ("n",),
    augment.duplicate_batches_random: ("n",),
    augment.generate_multiple_image_batches: ("nh", "nw"),
    augment.generate_multiple_video_batches: ("nt", "nh", "nw"),
}
_ROUNDING_PERIOD = 2**20  # In place of the length of a pass, where that is unknown.


class PassKey(NamedTuple):
    """What the randomness of one rank's pass is derived from."""

    seed: int
    rank: int
    epoch: int


class Copier:
    """Turns a batch into its copies. `copies` states their number, for a function that is not one of pimm's."""

    def __init__(self, function: Augment, copies: int | None = None) -> None:
        if copies is not None:
            augment.check_count("copies", copies)
        target = function.func if isinstance(function, partial) else function
        is_built_in = any(target is known for known in _FACTORS)
        # A batch is copied when it is served, so the cache can hold views.
        self.function = partial(function, share=True) if is_built_in else function
        self.takes_generator = _takes_generator(function)
        known_factor = _factor_of(function) if is_built_in else None
        if known_factor is not None and copies not in (None, known_factor):
            raise ValueError(f"copies={copies} contradicts the function, which makes {known_factor}. Leave it out.")
        #: The mean number of copies, or None.
        self.factor: float | None = known_factor or copies
        #: Whether it may draw from the global generators, which a background thread must not.
        self.needs_globals = not self.takes_generator and known_factor is None
        self._is_fractional = known_factor is not None and target is augment.duplicate_batches_random

    def total(self, batches: int) -> int | None:
        """The number of copies of the first so many batches."""
        return None if self.factor is None else math.floor(round(batches * self.factor, 6))

    def __call__(self, batch: Any, key: PassKey, number: int, batches: int | None) -> list[Any]:
        """The copies of batch `number` in a pass of `batches`. With `needs_globals`, it seeds the global generators."""
        if self._is_fractional:
            return augment.duplicate_batches(batch, self._rounded_count(key, number, batches), share=True)
        position = (key.seed, "replay augment", key.rank, key.epoch, number)
        if self.needs_globals:
            seed_host(derive_seed(*position))
        options = {"generator": derive_generator(*position)} if self.takes_generator else {}
        result = self.function(batch, **options)
        if not isinstance(result, list | tuple) and not inspect.isgenerator(result):
            raise TypeError(f"The function must return a list of batches, and it returned a {type(result).__name__}.")
        copies = list(result)
        if self.factor not in (None, len(copies)):
            raise ValueError(f"The function returned {len(copies)} batches, and copies={self.factor}.")
        return copies

    def _rounded_count(self, key: PassKey, number: int, batches: int | None) -> int:
        """Rounding the running total keeps the count equal on all ranks, and that of a pass equal in all passes."""
        turn = (number + derive_seed(key.seed, "replay rounding", key.epoch)) % (batches or _ROUNDING_PERIOD)
        return (self.total(turn + 1) or 0) - (self.total(turn) or 0)


def _takes_generator(function: Augment) -> bool:
    try:
        return "generator" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def _factor_of(function: Augment) -> float | None:
    """The mean number of copies of one of pimm's functions, if its arguments are bound by name."""
    if not isinstance(function, partial):
        return None
    names = _FACTORS[function.func]
    if not all(name in function.keywords for name in names):
        return None
    if function.func is not augment.duplicate_batches_random:
        for name in names:
            augment.check_count(name, function.keywords[name])
    factor = math.prod(function.keywords[name] for name in names)
    if not 0 < factor < math.inf:
        raise ValueError(f"n={factor} must be above 0.")
    return factor
