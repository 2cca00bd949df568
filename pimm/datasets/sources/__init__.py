"""Indexed datasets over tar shards, Energon datasets and JSON files."""

from pimm.datasets.sources.energon import EnergonDataset
from pimm.datasets.sources.shards import WebDatasetShards
from pimm.datasets.sources.source import DamagedSampleError, WeightedBlend
from pimm.utils.lazy import lazy_names

__all__ = ["DamagedSampleError", "EnergonDataset", "WebDatasetShards", "WeightedBlend"]

__getattr__ = lazy_names(
    __name__,
    JsonConversations="pimm.tasks.language.data.conversations",
    write_digit_questions="pimm.tasks.language.data.digit_questions",
)
