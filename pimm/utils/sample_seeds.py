"""A seed for each sample of the running micro-batch, for models that draw random numbers per sample.

The seed depends on the run's seed, the step and the sample's id. It does not depend on the sample's place in a batch,
so what a model draws from it is the same under any accumulation and on any number of ranks.
"""

from collections.abc import Sequence

import torch

from pimm.utils.seeding import derive_seed


class running_samples:
    """A context around one forward and backward. `ids` are those of its samples, in the order of the batch.

    Where each rank numbers its samples by itself, as in a stream, `rank` keeps their seeds apart.
    """

    current: "running_samples | None" = None  # Not per thread, since a device's backward has a thread of its own.

    def __init__(self, seed: int, step: int, ids: Sequence[object], rank: int = 0) -> None:
        self.position = (seed, step, rank)
        self.ids = ids

    def __enter__(self) -> None:
        running_samples.current = self

    def __exit__(self, *exception: object) -> None:
        running_samples.current = None


def sample_seeds(count: int) -> list[int]:
    """A seed for each of the `count` rows of the batch that the model was called with.

    Outside a training step, and where the rows are not the loader's samples, they come from torch's global generator.
    """
    running = running_samples.current
    if running is None or len(running.ids) != count:
        return torch.randint(2**62, (count,), device="cpu").tolist()
    return [derive_seed("sample", *running.position, str(sample_id)) for sample_id in running.ids]
