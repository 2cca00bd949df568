"""Indexed datasets over tar shards, Energon datasets and JSON files."""

from pimm.datasets.sources.conversations import JsonConversations
from pimm.datasets.sources.digit_questions import write_digit_questions
from pimm.datasets.sources.energon import EnergonDataset
from pimm.datasets.sources.shards import WebDatasetShards
from pimm.datasets.sources.source import DamagedSampleError, WeightedBlend

__all__ = [
    "DamagedSampleError",
    "EnergonDataset",
    "JsonConversations",
    "WebDatasetShards",
    "WeightedBlend",
    "write_digit_questions",
]
