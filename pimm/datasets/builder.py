"""The registries of datasets, transforms and collate functions."""

from typing import Any

from pimm.utils.registry import Registry

DATASETS = Registry("datasets", ["pimm.datasets.concat", "pimm.datasets.sources"])
TRANSFORMS = Registry("transforms", ["pimm.datasets.compose"])
COLLATES = Registry("collates")
#: The classes that a dataset of shards may build its samples as, by the names that Energon gives them.
SAMPLE_TYPES = Registry("sample types")


def build_dataset(cfg: Any) -> Any:
    """Build a dataset from `dict(type=..., ...)`."""
    return DATASETS.build(cfg)
