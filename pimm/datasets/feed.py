"""What the trainer takes its steps from, and the settings that all sources share."""

import itertools
import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from pimm.datasets.batches import Packing, Step
from pimm.datasets.collate import Collate, collate_fn
from pimm.datasets.workers import Workers
from pimm.utils import comm

logger = logging.getLogger("pimm")


@dataclass(frozen=True)
class Batching:
    """How samples become steps. `batch_size` is over all ranks, and a round is `passes` passes over the data."""

    batch_size: int
    accumulation: int = 1
    passes: int = 1
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    collate: Collate = collate_fn
    packing: Packing | None = None
    mix_prob: float = 0
    max_bad_samples: int = 0
    workers: Workers = field(default_factory=Workers)

    @property
    def per_rank(self) -> int:
        return self.batch_size // self.world_size

    def signature(self) -> dict[str, Any]:
        return {
            "batch_size x gradient_accumulation_steps": self.batch_size * self.accumulation,
            "seed": self.seed,
            "epoch / eval_epoch (passes in a round)": self.passes,
            "data.packing": self.packing and self.packing.signature(),
        }


class Feed:
    """A source of steps. Its length is the number of steps in a round."""

    #: False where the number of steps that the config implies cannot be worked out, so that `max_iter` must give it.
    is_bounded = True
    #: False where `Step.samples` may include samples that loading then drops.
    counts_samples = True
    _has_noted_length = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        #: None where only reading to the end tells.
        self.steps_per_epoch: int | None = None
        #: Counts that belong to no step, such as samples dropped at the end of a pass. The trainer takes them.
        self.events: list[tuple[str, int, str | None]] = []

    def steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        """This rank's steps of round `epoch`, from number `start` on. All ranks get equally many."""
        raise NotImplementedError

    def signature(self) -> dict[str, Any]:
        """The values that give a position its meaning. A resume refuses to change them."""
        return {}

    def describe(self) -> str:
        """A line for the log."""
        return ""

    def note_length(self, is_longer: bool) -> None:
        """Say once that the data is not as long as its `__len__` states."""
        if not self._has_noted_length and comm.is_main_process():
            effect = "runs on past its __len__, where each round ends" if is_longer else "ends before its __len__"
            remedy = "" if is_longer else ", so the schedule will not reach its end. __len__ is this rank's share"
            logger.warning(f"The training data {effect}{remedy}.")
        self._has_noted_length = True

    def remedy(self, slowdown: float) -> str:
        """What to do if steps take `slowdown` times as long as they would with their data at hand."""
        return f"Raise num_worker, or replay each batch {slowdown:.1f} times with data.replay."

    def state_dict(self) -> dict[str, Any]:
        """What this rank needs, beyond the position, to go on after the last step that it gave out."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError("This loader reads a stream of unknown length.")
        return self.steps_per_epoch

    def __bool__(self) -> bool:
        return True


def fewest_over_ranks(number: int) -> int:
    return number if comm.get_world_size() == 1 else int(comm.all_reduce(torch.tensor(int(number)), "min"))


def agree(step: Step | None) -> Step | None:
    """`step` with its samples counted over all ranks, or None on every rank once one has run out."""
    samples = sum(batch.samples for batch in step.micro_batches) if step else 0
    if comm.get_world_size() > 1:
        samples, ended = comm.all_reduce(torch.tensor([samples, step is None])).tolist()
        if ended:
            return None
    return step and Step(step.micro_batches, samples, step.events, step.figures)


def has_state(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def restarted_if_spent(source: Iterable[Any]) -> Iterator[Any]:
    """The next pass of a source that was restored between two. Its state may be that of the end of the last."""

    def passes(items: Iterator[Any]) -> Iterator[Iterator[Any]]:
        first = list(itertools.islice(items, 1))  # Not before it is asked for, and under that request's seed.
        yield itertools.chain(first, items) if first else iter(source)

    return itertools.chain.from_iterable(passes(iter(source)))


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` must be iterated, having no index."""
    getitem = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    return isinstance(dataset, IterableDataset) or (getitem is Dataset.__getitem__ and hasattr(dataset, "__iter__"))
