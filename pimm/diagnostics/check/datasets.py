"""Tries what the training data claims of itself."""

from collections.abc import Iterator, Sized

from pimm.datasets.protocol import is_stream
from pimm.engines.train import Trainer
from pimm.utils.seeding import draws_random, has_drawn_since, preserved_rng, seed_all

_SAMPLES_TRIED = 16


def dataset_problems(trainer: Trainer) -> Iterator[str]:
    """A sentence for each claim that is false."""
    dataset = trainer.feed.read_only_dataset
    if dataset is None or draws_random(dataset) or is_stream(dataset) or not isinstance(dataset, Sized):
        return
    with preserved_rng():
        seed_all(0)
        for index in range(0, len(dataset), len(dataset) // _SAMPLES_TRIED + 1):
            dataset[index]  # type: ignore[index]
        if has_drawn_since(0):
            yield (
                f"{type(dataset).__name__} says draws_random = False, and draws random numbers. Its samples would "
                "depend on num_worker, and differ after a resume. Remove that line."
            )
