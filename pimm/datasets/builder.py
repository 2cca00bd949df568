"""The registries of datasets, transforms and collate functions."""

from collections.abc import Iterator, Mapping
from typing import Any

from pimm.utils.registry import Registry

DATASETS = Registry("datasets", ["pimm.datasets.concat", "pimm.datasets.sources"])
TRANSFORMS = Registry("transforms", ["pimm.datasets.compose"])
COLLATES = Registry("collates")
#: The classes that a dataset of shards may build its samples as, by the names that Energon gives them.
SAMPLE_TYPES = Registry("sample types")
#: The `type` of an `encoder` that names none.
DEFAULT_ENCODER = "MultiModalTaskEncoder"


def build_dataset(cfg: Any) -> Any:
    """Build a dataset from `dict(type=..., ...)`."""
    return DATASETS.build(cfg)


def build_encoders(entry: object) -> Iterator[Any]:
    """The collates and encoders in a config's `data`, for training. No dataset is opened: it may be gone by now."""
    if not isinstance(entry, Mapping):
        return
    for key in ("collate", "encoder"):
        if isinstance(entry.get(key), Mapping):
            yield COLLATES.build(entry[key], {"type": DEFAULT_ENCODER})
    for inner in (entry.get("train"), entry.get("dataset"), *(entry.get("datasets") or ())):
        yield from build_encoders(inner)
