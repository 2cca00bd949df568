"""Tries what the training data claims of itself."""

import random
from collections.abc import Iterator, Sized

import numpy as np
import torch

from pimm.datasets.protocol import is_stream
from pimm.diagnostics.check.digests import fingerprint
from pimm.engines.train import Trainer
from pimm.utils.seeding import draws_random, preserved_rng

_SAMPLES_TRIED = 16


def dataset_problems(trainer: Trainer) -> Iterator[str]:
    """A sentence for each claim that is false."""
    dataset = trainer.feed.read_only_dataset
    if dataset is None or draws_random(dataset) or is_stream(dataset) or not isinstance(dataset, Sized):
        return
    with preserved_rng():
        before = _generator_states()
        for index in range(0, len(dataset), len(dataset) // _SAMPLES_TRIED + 1):
            dataset[index]  # type: ignore[index]
        if _generator_states() != before:
            yield (
                f"{type(dataset).__name__} says draws_random = False, and draws random numbers. Its samples would "
                "depend on num_worker, and differ after a resume. Remove that line."
            )


def _generator_states() -> int:
    return fingerprint([random.getstate(), np.random.get_state(), torch.get_rng_state()])
