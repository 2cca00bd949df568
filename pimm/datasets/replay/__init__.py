"""Cached replay: each fetched batch becomes several, served shuffled from a cache (data echoing, arXiv 1907.05550).

`cache.py` is the algorithm. `loader.py` feeds it from a thread (`threaded.py`) for any iterable, and `feed.py` from
worker processes (`sources.py`) for the trainer.
"""

from pimm.datasets.replay.augment import (
    REPLAY_AUGMENTS,
    duplicate_batches,
    duplicate_batches_random,
    generate_multiple_image_batches,
    generate_multiple_video_batches,
)
from pimm.datasets.replay.concatenate import concatenate_batches
from pimm.datasets.replay.loader import CachedReplayDataLoader, get_cached_replay_dataloader

__all__ = [
    "REPLAY_AUGMENTS",
    "CachedReplayDataLoader",
    "concatenate_batches",
    "duplicate_batches",
    "duplicate_batches_random",
    "generate_multiple_image_batches",
    "generate_multiple_video_batches",
    "get_cached_replay_dataloader",
]
