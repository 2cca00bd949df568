"""Builds a list of transforms, and applies them in order."""

from collections.abc import Mapping, Sequence
from typing import Any

from pimm.datasets.builder import TRANSFORMS
from pimm.utils.errors import ConfigError


@TRANSFORMS.register_module()
class Compose:
    """Applies `cfg`, a list of transforms, each a `dict(type=..., ...)` or a callable. None is the empty list."""

    def __init__(self, cfg: Sequence[Any] | None = None) -> None:
        if isinstance(cfg, Mapping | str):
            raise ConfigError(f"transforms come as a list, not as {cfg!r}. Put it in square brackets.")
        entries = [cfg] if callable(cfg) else cfg or ()
        self.transforms = [entry if callable(entry) else TRANSFORMS.build(entry) for entry in entries]

    def __call__(self, sample: Any) -> Any:
        if isinstance(sample, dict):
            sample = sample.copy()
        for transform in self.transforms:
            sample = transform(sample)
            if sample is None:
                name = getattr(transform, "__name__", type(transform).__name__)
                raise ConfigError(f"The transform {name} returned None. It must return the sample.")
        return sample
