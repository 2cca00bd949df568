"""Datasets, and the way from their samples to the batches of a step."""

from pimm.datasets.builder import COLLATES, DATASETS, TRANSFORMS, build_dataset
from pimm.datasets.collate import collate_fn

__all__ = ["COLLATES", "DATASETS", "TRANSFORMS", "build_dataset", "collate_fn"]
