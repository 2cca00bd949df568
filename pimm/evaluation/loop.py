"""The one evaluation loop. An evaluator supplies the scorer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.device import to_device
from pimm.datasets.loading.evaluation import batches_of
from pimm.parallel import Parallel
from pimm.utils.events import EventStorage

#: Runs the model on a batch, and returns (value, weight) by name. Either may be a tensor, and a value may be an array.
Scorer = Callable[[MicroBatch], Mapping[str, tuple[Any, Any]]]

_BATCHES_BETWEEN_READS = 256


class Score(NamedTuple):
    """The sum of value * weight, and the sum of the weights."""

    total: Any
    weight: float

    @property
    def mean(self) -> Any:
        return self.total / self.weight


def evaluate(loader: Any, scorer: Scorer, parallel: Parallel) -> dict[str, Score]:
    """The scores over all ranks, in float64, without those whose weights are all 0. All ranks call this together.

    The scorer also gets the fillers that keep a rank in step with the others, and what it returns for those is dropped.
    """
    sums = EventStorage()
    for number, batch in enumerate(batches_of(loader), 1):
        scores = scorer(replace(batch, data=to_device(batch.data, parallel.device)))
        for name, (value, weight) in scores.items() if batch.samples else ():
            sums.put_scalar(name, value, weight)
        if number % _BATCHES_BETWEEN_READS == 0:
            sums.materialize()
    joined: dict[str, Score] = {}
    for own in parallel.data.all_gather(sums.state_dict()):
        for name, (_, total, count) in own.items():
            earlier = joined.get(name, Score(0, 0))
            joined[name] = Score(earlier.total + total, earlier.weight + count)
    return {name: score for name, score in joined.items() if score.weight}


def loss_of(outputs: Mapping[str, Any], batch: MicroBatch) -> dict[str, tuple[Any, Any]]:
    """The model's `loss`, if it returns one, weighted by its `loss_count` or else by the samples."""
    return {} if outputs.get("loss") is None else {"loss": (outputs["loss"], outputs.get("loss_count", batch.samples))}
