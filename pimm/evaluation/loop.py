"""The one evaluation loop, which evaluators and testers share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.device import to_device
from pimm.datasets.loading.evaluation import EvalLoader, batches_of
from pimm.parallel import Parallel
from pimm.utils import comm
from pimm.utils.events import EventStorage
from pimm.utils.memory import is_out_of_memory, release_memory
from pimm.utils.progress import progress_bar

#: Runs the model on a batch, and returns (value, weight) by name. Either may be a tensor, and a value may be an array.
Scorer = Callable[[MicroBatch], Mapping[str, tuple[Any, Any]]]
Result = TypeVar("Result")

_BATCHES_BETWEEN_READS = 256


class Interruption(NamedTuple):
    """`is_wanted` tells whether this rank should break an evaluation off. All ranks then raise `error`."""

    is_wanted: Callable[[], object]
    error: type[BaseException]

    def check(self) -> None:
        """All ranks call this together."""
        if comm.any_rank(bool(self.is_wanted())):
            raise self.error


_interruption: ContextVar[Interruption | None] = ContextVar("interruption", default=None)


@contextmanager
def interruptible(interruption: Interruption) -> Iterator[None]:
    """Within the block, the evaluation loop looks between its batches whether to break off."""
    interruption.check()
    token = _interruption.set(interruption)
    try:
        yield
    finally:
        _interruption.reset(token)


class Score(NamedTuple):
    """The sum of value * weight, and the sum of the weights."""

    total: Any
    weight: float

    @property
    def mean(self) -> Any:
        return self.total / self.weight


def evaluate(loader: Iterable[Any], scorer: Scorer, parallel: Parallel) -> dict[str, Score]:
    """The scores over all ranks, in float64, without those whose weights are all 0. All ranks call this together.

    The scorer also gets the fillers that keep a rank in step with the others, and what it returns for those is dropped.
    """

    def score(batch: MicroBatch) -> Mapping[str, tuple[Any, Any]]:
        scores = scorer(replace(batch, data=to_device(batch.data, parallel.device)))
        return scores if batch.samples else {}

    sums = EventStorage()
    for number, scores in enumerate(map_batches(loader, score, "Validating", may_split_batches(parallel)), 1):
        for name, (value, weight) in scores.items():
            sums.put_scalar(name, value, weight)
        if number % _BATCHES_BETWEEN_READS == 0:
            sums.materialize()
    joined: dict[str, Score] = {}
    for rank_sums in parallel.data.all_gather(sums.state_dict()):
        for name, (_, total, count) in rank_sums.items():
            earlier = joined.get(name, Score(0, 0))
            joined[name] = Score(earlier.total + total, earlier.weight + count)
    return {name: score for name, score in joined.items() if score.weight}


def may_split_batches(parallel: Parallel) -> bool:
    """With shards or split tokens, a forward holds collectives, so one rank cannot make more of them than another."""
    return parallel.cfg.on_out_of_memory == "split" and not parallel.is_sharded and parallel.data.copies == 1


def map_batches(
    loader: Iterable[Any], function: Callable[[MicroBatch], Result], label: str, may_split: bool
) -> Iterator[Result]:
    """`function` of each of this rank's batches. All ranks call this together, and a failure on one raises on all.

    With `may_split`, a batch that runs out of memory is given to `function` again in halves.
    """
    run = partial(_in_halves, loader, function, may_split)
    batches = batches_of(loader)
    interruption = _interruption.get()
    with progress_bar(label, loader.batch_count() if isinstance(loader, EvalLoader) else None) as advance:
        while True:
            batch = failure = None
            results: list[Result] = []
            try:
                batch = next(batches, None)
                if batch is not None:
                    results = run(batch)
            except Exception as error:
                failure = error
            if not _agree_to_go_on(batch is not None, failure, interruption):
                return
            advance()
            yield from results


def _agree_to_go_on(has_batch: bool, failure: Exception | None, interruption: Interruption | None) -> bool:
    """Whether any rank still had a batch. Raises if one has failed, or has been asked to stop."""
    is_stopping = interruption is not None and bool(interruption.is_wanted())
    flags = [has_batch, failure is not None, is_stopping]
    if comm.get_world_size() > 1:
        flags = comm.all_reduce(torch.tensor(flags, dtype=torch.int64), "max").tolist()
    any_batch, any_failure, any_stopping = flags
    if any_failure:
        message = comm.first_of(failure and f"on rank {comm.get_rank()}: {type(failure).__name__}: {failure}")
        raise failure or RuntimeError(f"The evaluation failed {message}")
    if any_stopping and any_batch and interruption is not None:
        raise interruption.error
    return bool(any_batch)


def _in_halves(
    loader: Iterable[Any], function: Callable[[MicroBatch], Result], may_split: bool, batch: MicroBatch
) -> list[Result]:
    try:
        return [function(batch)]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        message = str(error)
    release_memory()
    halves = loader.halves(batch) if may_split and isinstance(loader, EvalLoader) else None
    if halves is None or len(halves) < 2:
        raise torch.OutOfMemoryError(
            f"The held-out samples {list(batch.ids)} do not fit in memory. Crop them, lower batch_size_val or "
            f"batch_size_test, or set eval_amp=True.\n{message}"
        )
    return [result for half in halves for result in _in_halves(loader, function, may_split, half)]


def loss_of(outputs: Mapping[str, Any], batch: MicroBatch) -> dict[str, tuple[Any, Any]]:
    """The model's `loss`, if it returns one, weighted by its `loss_count` or else by the samples."""
    if outputs.get("loss") is None:
        return {}
    return {"loss": (outputs["loss"], outputs.get("loss_count", batch.samples))}
