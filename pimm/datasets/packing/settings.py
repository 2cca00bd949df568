"""The keys of `data.packing`."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pimm.datasets.packing.packer import TOLERANCE
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError

AUTO = "auto"

_OVERFLOWS = ("error", "truncate", "drop")
_LEAST_VALUES = {"min_capacity": 1, "buffer_size": 1, "length_margin": 0, "num_worker": 0, "tolerance": 0}
_DEFAULT_MIN_CAPACITY = 1024


@dataclass(frozen=True)
class PackingSettings:
    """How samples are packed.

    Attributes:
        capacity: The positions in a pack, or "auto" for the longest sample, and at least `min_capacity`.
        overflow: What becomes of a longer sample. "error" splits a document over packs, and names any other sample.
            "truncate" and "drop" do that, and count it.
        length: A key of the sample, or a function of it, that gives its length.
        length_margin: Each sample is planned at its longest measured length times 1 + this.
        buffer_size: The samples of a stream that are packed at a time.
        cache: Whether measured lengths are kept under $PIMM_CACHE.
        num_worker: The processes a rank that measure lengths. None uses several if measuring is slow.
        tolerance: The share of packs that best fit may waste before slower, tighter methods are tried.
        min_capacity: With capacity="auto", the least capacity, and the length at which documents are split.
    """

    capacity: int | str
    overflow: str = "error"
    length: str | Callable[[Any], int] | None = None
    length_margin: float | None = None
    buffer_size: int = 1000
    cache: bool = True
    num_worker: int | None = None
    tolerance: float = TOLERANCE
    min_capacity: int = _DEFAULT_MIN_CAPACITY

    @classmethod
    def from_config(cls, cfg: object) -> "PackingSettings":
        if not isinstance(cfg, Mapping):
            raise ConfigError(f"data.packing={cfg!r} must be dict(capacity=..., ...).")
        if problems := argument_problems(cls, cfg):
            raise ConfigError("\n".join(f"data.packing: {problem}" for problem in problems))
        return cls(**cfg)

    def __post_init__(self) -> None:
        is_size = isinstance(self.capacity, numbers.Integral) and self.capacity >= 1  # type: ignore[operator]
        if not is_size and self.capacity != AUTO:
            raise ConfigError(f"data.packing.capacity={self.capacity!r} must be an integer of at least 1, or 'auto'.")
        for name, least in _LEAST_VALUES.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise ConfigError(f"data.packing.{name}={value} must be at least {least}.")
        if self.overflow not in _OVERFLOWS:
            raise ConfigError(f"data.packing.overflow={self.overflow!r} must be 'error', 'truncate' or 'drop'.")
        if self.capacity == AUTO and self.overflow != "error":
            raise ConfigError(
                f"data.packing.overflow={self.overflow!r} has no effect, since capacity='auto' fits every sample. "
                "Set the capacity to a number."
            )
        if not (self.length is None or isinstance(self.length, str) or callable(self.length)):
            raise ConfigError(f"data.packing.length={self.length!r} must be a key of the samples or a function.")

    @property
    def split_length(self) -> int:
        """A longer sample is split over packs, if it can be."""
        return self.min_capacity if self.capacity == AUTO else int(self.capacity)
