"""Transforms of images and clips."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from pimm.datasets.builder import TRANSFORMS
from pimm.datasets.compose import Compose
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError

#: Those of pimm's other transforms that only move a sample's entries about, and so serve pictures too.
_GENERAL = ("Collect", "Copy", "ToTensor", "Update")


@TRANSFORMS.register_module()
class RandomHorizontalFlip:
    """Mirrors a sample's `image` or `video` from left to right, with the chance `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ConfigError(f"p={p} must lie between 0 and 1.")
        self.p = p

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        if random.random() >= self.p:
            return sample
        return sample | {key: sample[key].flip(-1) for key in ("image", "video") if key in sample}


def picture_transforms(entries: Sequence[Any] | None) -> Compose:
    """`Compose`, where `RandomFlip` flips pictures. A transform for point clouds would do nothing, and is refused."""
    if isinstance(entries, list | tuple):
        entries = [_for_pictures(entry) for entry in entries]
    compose = Compose(entries)
    for transform in compose.transforms:
        kind = type(transform)
        if is_builtin(kind) and kind is not RandomHorizontalFlip and kind.__name__ not in _GENERAL:
            raise ConfigError(
                f"transform: {kind.__name__} works on point clouds, and would leave pictures as they are. pimm has "
                "RandomFlip for pictures. For others, give a function from sample to sample."
            )
    return compose


def _for_pictures(entry: Any) -> Any:
    if isinstance(entry, Mapping) and entry.get("type") == "RandomFlip" and is_builtin(TRANSFORMS.get("RandomFlip")):
        return {**entry, "type": RandomHorizontalFlip}
    return entry
