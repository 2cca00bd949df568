"""Lets the trainer take its steps from any iterable that a subclass returns from `build_train_loader`."""

import itertools
import logging
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch

from pimm.datasets.batches import MicroBatch, Step
from pimm.datasets.feed import Feed, agree, fewest_over_ranks, has_state, restarted_if_spent
from pimm.datasets.workers import forget_workers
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
    """Each item of `loader` is a micro-batch, and `passes` passes a round. Other attributes are the loader's."""

    def __init__(self, loader: Any, accumulation: int, passes: int, seed: int) -> None:
        super().__init__(getattr(loader, "dataset", None))
        self.loader = loader
        self.accumulation = accumulation
        self.passes = passes
        self.seed = seed
        self._pass = self._given = 0
        self._restored: Any = None
        if getattr(loader, "persistent_workers", False):
            logger.info("The training loader's workers restart at each pass, which gives them that pass's seeds.")
        try:
            length = len(loader)
        except TypeError:
            return
        self.steps_per_epoch = fewest_over_ranks(length // accumulation or min(length, 1)) * passes

    def steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        if self._pass < epoch * self.passes:
            self._pass, self._given = epoch * self.passes, 0
        while self._pass < (epoch + 1) * self.passes:
            yield from self._pass_steps()
            self._pass, self._given = self._pass + 1, 0

    def _pass_steps(self) -> Iterator[Step]:
        base = derive_seed(self.seed, "loader", self._pass, comm.get_rank())
        batches, first = self._open(base), self._given if has_state(self.loader) else 0
        if first < self._given:
            logger.info(f"The training loader has no state_dict, so it is fast-forwarded through {self._given} steps.")
        # Taking an item from a list runs no code that could draw a random number.
        may_draw, alone = type(self.loader) not in (list, tuple), comm.get_world_size() == 1
        stated = self.steps_per_epoch and self.steps_per_epoch // self.passes
        totals = None if may_draw or alone else self._samples_by_step(stated or 0)
        for number in itertools.count(first):
            if may_draw:
                seed_host(seed_at(base, number + 1))
            own = Step([])
            for data in batches:
                own.micro_batches.append(MicroBatch(data, (), samples := count_samples(data)))
                own.samples += samples
                if len(own.micro_batches) == self.accumulation:
                    break
            if number < self._given:
                continue
            self._given = number + 1
            is_whole = len(own.micro_batches) == self.accumulation
            if alone:
                step = own if is_whole or (own.micro_batches and number == 0) else None
            elif totals is not None:
                step = Step(own.micro_batches, totals[number]) if number < len(totals) else None
            else:
                step = agree(own if is_whole else None)
            if step is None or number == stated:
                if stated is not None and (step is not None or number < stated):
                    self.note_length(is_longer=step is not None)
                self.events += [("dropped_samples", own.samples, None)] if own.samples else []
                return
            yield step

    def _samples_by_step(self, steps: int) -> list[int]:
        """The ranks can add up a list's samples in advance, and need not ask each other at every step."""
        counts = torch.tensor([count_samples(batch) for batch in self.loader[: steps * self.accumulation]])
        return comm.all_reduce(counts.reshape(steps, -1).sum(1)).tolist()

    def _open(self, seed: int) -> Iterator[Any]:
        seed_host(seed)
        for part in (self.loader, getattr(self.loader, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(self._pass)
        forget_workers(self.loader)
        restored, self._restored = self._restored, None
        if restored is None:
            return iter(self.loader)
        self.loader.load_state_dict(restored)
        return iter(self.loader) if self._given else restarted_if_spent(self.loader)

    def state_dict(self) -> dict[str, Any]:
        own = self.loader.state_dict() if self._restored is None and has_state(self.loader) else self._restored
        return {"pass": self._pass, "given": self._given, "loader": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass, self._given = state["pass"], state["given"]
        self._restored = state["loader"] if has_state(self.loader) else None

    def signature(self) -> dict[str, Any]:
        return {
            "the steps in a round": self.steps_per_epoch,
            "the number of ranks (the loader is your own)": comm.get_world_size(),
            "gradient_accumulation_steps": self.accumulation,
            "epoch / eval_epoch (passes in a round)": self.passes,
            "seed": self.seed,
        }

    def describe(self) -> str:
        steps = "" if self.steps_per_epoch is None else f", {self.steps_per_epoch // self.passes} steps a pass"
        return f"a {type(self.loader).__name__}{steps}"

    def close(self) -> None:
        forget_workers(self.loader)
        if hasattr(self.loader, "close"):
            self.loader.close()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)
