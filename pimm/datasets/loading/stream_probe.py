"""Finds out whether a stream splits itself over the ranks, by comparing its first samples on all of them."""

import itertools
from copy import deepcopy
from typing import Any, TypeVar

from pimm.datasets import tally
from pimm.parallel import DataRanks
from pimm.utils.digest import content_digest
from pimm.utils.seeding import derive_seed, preserved_rng, seed_host

Value = TypeVar("Value")

_SAMPLES_COMPARED = 8


def repeats_on_ranks(stream: Any, seed: int, ranks: DataRanks) -> bool:
    """Whether it gives every rank the same samples. All ranks call this together.

    They read a copy under one seed, so that random augmentation hides nothing. `splits_itself = True` on the stream
    spares the reading.
    """
    if ranks.size == 1 or getattr(stream, "splits_itself", False):
        return False
    by_rank = ranks.all_gather(_first_digests(stream, seed))
    first = by_rank[0]
    # Samples that cannot be told from each other say nothing about the ranks either.
    return len(set(first)) > 1 and all(digests == first for digests in by_rank)


def _first_digests(stream: Any, seed: int) -> list[int]:
    copy = copy_or_none(stream)
    if copy is None:
        return []
    digests = []
    with preserved_rng():
        seed_host(derive_seed(seed, "stream probe"))
        try:
            if hasattr(copy, "set_epoch"):
                copy.set_epoch(0)
            for sample in itertools.islice(copy, _SAMPLES_COMPARED):
                digests.append(content_digest(sample))
        except Exception:
            pass  # Training meets the same error, and names the sample.
    tally.collect()
    return digests


def copy_or_none(value: Value) -> Value | None:
    """A deep copy, or None for what holds an open file, a lock or a generator."""
    try:
        return deepcopy(value)
    except Exception:
        return None
