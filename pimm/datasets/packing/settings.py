"""The keys of `data.packing`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pimm.datasets.packing.packer import TOLERANCE
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError

_OVERFLOWS = ("error", "truncate", "drop")


@dataclass(frozen=True)
class PackingSettings:
    """Described in docs/packing.md."""

    capacity: int
    overflow: str = "error"
    length: str | Callable[[Any], int] | None = None
    length_margin: float | None = None
    buffer_size: int = 1000
    cache: bool = True
    num_worker: int | None = None
    tolerance: float = TOLERANCE

    @classmethod
    def from_config(cls, cfg: Any) -> "PackingSettings":
        if not isinstance(cfg, Mapping):
            raise ConfigError(f"data.packing={cfg!r} must be dict(capacity=..., ...).")
        if problems := argument_problems(cls, cfg):
            raise ConfigError("\n".join(f"data.packing: {problem}" for problem in problems))
        return cls(**cfg)

    def __post_init__(self) -> None:
        for name, least in dict(capacity=1, buffer_size=1, length_margin=0, num_worker=0, tolerance=0).items():
            if (value := getattr(self, name)) is not None and not least <= value < float("inf"):
                raise ConfigError(f"data.packing.{name}={value} must be at least {least}.")
        if self.overflow not in _OVERFLOWS:
            raise ConfigError(f"data.packing.overflow={self.overflow!r} must be 'error', 'truncate' or 'drop'.")
        if not (self.length is None or isinstance(self.length, str) or callable(self.length)):
            raise ConfigError(f"data.packing.length={self.length!r} must be a key of the samples or a function.")
