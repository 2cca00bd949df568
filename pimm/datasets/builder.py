"""The registries of datasets, transforms and collate functions."""

from typing import Any

from pimm.utils.registry import Registry

DATASETS = Registry("datasets", package="pimm.datasets")
TRANSFORMS = Registry("transforms", package="pimm.datasets")
COLLATES = Registry("collates", package="pimm.datasets")


def build_dataset(cfg: Any) -> Any:
    """Build a dataset from `dict(type=..., ...)`."""
    return DATASETS.build(cfg)
