"""Lets the trainer take its steps from any iterable that a subclass returns from `build_train_loader`."""

import itertools
import logging
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch

from pimm.datasets.batches import MicroBatch, Step
from pimm.datasets.feed import Feed, agree, fewest_over_ranks
from pimm.utils import comm
from pimm.utils.seeding import derive_seed, seed_at, seed_host

logger = logging.getLogger("pimm")


def count_samples(batch: Any) -> int:
    """The number of samples in a batch: by its `offset`, else by its first tensor, else 1."""
    if type(batch) is dict or isinstance(batch, Mapping):
        if "offset" in batch:
            return len(batch["offset"])
        batch = batch.values()
    elif not isinstance(batch, list | tuple):
        batch = [batch]
    for value in batch:
        if isinstance(value, torch.Tensor) and value.ndim:
            return value.shape[0]
    return 1


class CustomFeed(Feed):
    """Each item of `loader` is a micro-batch, and each pass over it a round. Other attributes are the loader's."""

    def __init__(self, loader: Any, accumulation: int, seed: int) -> None:
        super().__init__(getattr(loader, "dataset", None))
        self.loader = loader
        self.accumulation = accumulation
        self.seed = seed
        self._is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._restored: dict[str, Any] | None = None
        try:
            length = len(loader)
        except TypeError:
            return
        self.steps_per_epoch = fewest_over_ranks(length // accumulation or min(length, 1))

    def steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        base = derive_seed(self.seed, "loader", epoch, comm.get_rank())
        batches = self._open(epoch, base)
        if start and not self._is_stateful:
            logger.info(f"The training loader has no state_dict, so it is fast-forwarded through {start} steps.")
        # Taking an item from a list runs no code that could draw a random number.
        may_draw, alone = type(self.loader) not in (list, tuple), comm.get_world_size() == 1
        for number in itertools.count(start if self._is_stateful else 0):
            if may_draw:
                seed_host(seed_at(base, number + 1))
            own = Step([])
            for data in batches:
                own.micro_batches.append(MicroBatch(data, (), samples := count_samples(data)))
                own.samples += samples
                if len(own.micro_batches) == self.accumulation:
                    break
            if number < start:
                continue
            is_whole = len(own.micro_batches) == self.accumulation
            if alone and own.micro_batches and (is_whole or number == 0):
                yield own
            elif not alone and (step := agree(own if is_whole else None)):
                yield step
            else:
                self.events += [("dropped_samples", own.samples, None)] if own.samples else []
                return

    def _open(self, epoch: int, seed: int) -> Iterator[Any]:
        seed_host(seed)
        for part in (self.loader, getattr(self.loader, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if self._restored is not None:
            self.loader.load_state_dict(self._restored["loader"])
            self._restored = None
        return iter(self.loader)

    def state_dict(self) -> dict[str, Any]:
        return self._restored or ({"loader": self.loader.state_dict()} if self._is_stateful else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state if self._is_stateful and state else None

    def signature(self) -> dict[str, Any]:
        return {
            "the steps in a round": self.steps_per_epoch,
            "the number of ranks (the loader is your own)": comm.get_world_size(),
            "gradient_accumulation_steps": self.accumulation,
            "seed": self.seed,
        }

    def describe(self) -> str:
        steps = "" if self.steps_per_epoch is None else f", {self.steps_per_epoch} steps a pass"
        return f"a {type(self.loader).__name__}{steps}"

    def close(self) -> None:
        if hasattr(self.loader, "close"):
            self.loader.close()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)
