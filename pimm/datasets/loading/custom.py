"""Lets the trainer take its steps from any iterable that a subclass returns from `build_train_loader`."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.feed import Batching, IteratorFeed, restarted_if_spent
from pimm.datasets.protocol import has_state
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed, seed_at, seed_host
from pimm.utils.torch_compat import forget_workers

logger = logging.getLogger("pimm")


def count_samples(batch: Any) -> int:
    """The number of samples in a batch: by its `offset`, else by its first tensor, else 1."""
    if isinstance(batch, dict | Mapping):
        if "offset" in batch:
            return len(batch["offset"])
        batch = batch.values()
    elif not isinstance(batch, list | tuple):
        batch = [batch]
    for value in batch:
        if isinstance(value, torch.Tensor) and value.ndim:
            return value.shape[0]
    return 1


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # A `DataLoader` has `__len__` even where its dataset has none.
        return None


class CustomFeed(IteratorFeed):
    """The feed of a subclass's own loader, each of whose items is a micro-batch. Other attributes are the loader's.

    It never reads ahead, since such a loader may make its batches from the model as it is now.
    """

    def __init__(self, loader: Any, batching: Batching) -> None:
        super().__init__(getattr(loader, "dataset", None), batching)
        self.loader = loader
        self.batch_size = getattr(loader, "batch_size", self.batch_size)
        self._given = 0
        self._restored: Any = None
        if getattr(loader, "persistent_workers", False):
            logger.info("The training loader's workers restart at each pass, which gives them that pass's seeds.")
        self._length = self._steps_of_this_rank = self._steps_per_pass = _length_of(loader)
        if self._length is not None:
            self._steps_of_this_rank = self._length // batching.accumulation or min(self._length, 1)
            self._steps_per_pass = batching.ranks.fewest(self._steps_of_this_rank)
            self.steps_per_epoch = self._steps_per_pass * batching.passes

    def begin_round(self, round_index: int) -> None:
        if (length := _length_of(self.loader)) != self._length:
            raise ConfigError(
                f"The training loader had {self._length} batches when the run began, and now has {length}. Its length "
                "fixes the steps in a round and the schedule. Keep it constant, or give it no __len__ and set max_iter."
            )
        if self.pass_index < round_index * self.batching.passes:
            self.pass_index = round_index * self.batching.passes
            self._given = 0

    def read_pass(self) -> Iterator[Step]:
        batching = self.batching
        base = derive_seed(batching.seed, "loader", self.pass_index, batching.ranks.rank)
        batches = self._open(base)
        first = self._given if has_state(self.loader) else 0
        if first < self._given:
            logger.info(f"The training loader has no state_dict, so it is fast-forwarded through {self._given} steps.")
        for number in itertools.count(first):
            seed_host(seed_at(base, number + 1))
            step = Step([])
            for data in itertools.islice(batches, batching.accumulation):
                samples = count_samples(data)
                step.micro_batches.append(MicroBatch(data, (), samples))
                step.samples += samples
            if number < self._given:
                continue
            self._given = number + 1
            is_whole = len(step.micro_batches) == batching.accumulation
            # A loader too short for one whole step still gives one, unless other ranks might have more of it.
            is_usable = is_whole or (step.micro_batches and number == 0 and batching.ranks.size == 1)
            if not is_usable or number == self._steps_per_pass:
                if is_usable and number == self._steps_of_this_rank:
                    self.note_length(is_longer=True)
                return self._drop(step)
            yield step

    def end_pass(self, unused: Iterator[Step]) -> None:
        self._drop(next(unused, Step([])))
        self.pass_index = self.pass_index + 1
        self._given = 0

    def _drop(self, step: Step) -> None:
        if step.samples:
            self.events.append(("dropped_samples", step.samples, None))

    def _open(self, seed: int) -> Iterator[Any]:
        seed_host(seed)
        for part in (self.loader, getattr(self.loader, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(self.pass_index)
        forget_workers(self.loader)
        restored = self._restored
        self._restored = None
        if restored is None:
            return iter(self.loader)
        self.loader.load_state_dict(restored)
        return iter(self.loader) if self._given else restarted_if_spent(self.loader)

    def state_dict(self) -> dict[str, Any]:
        of_loader = self.loader.state_dict() if self._restored is None and has_state(self.loader) else self._restored
        return {"pass": self.pass_index, "given": self._given, "loader": of_loader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pass_index = state["pass"]
        self._given = state["given"]
        self._restored = state["loader"] if has_state(self.loader) else None

    def signature(self) -> dict[str, Any]:
        return {
            "steps_per_round": self.steps_per_epoch,
            "data_ranks": self.batching.ranks.size,
            "accumulation": self.batching.accumulation,
            "passes_per_round": self.batching.passes,
            "seed": self.batching.seed,
        }

    def describe(self) -> str:
        steps = "" if self._steps_per_pass is None else f", {self._steps_per_pass} steps an epoch"
        return f"a {type(self.loader).__name__}{steps}"

    def close(self) -> None:
        forget_workers(self.loader)
        if hasattr(self.loader, "close"):
            self.loader.close()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)
