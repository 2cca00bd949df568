"""Splits a loss exactly whose terms are means over different numbers of items.

No one weight suits such a micro-batch. So the counts of the whole step are summed first, and each term's mean m over c
of its C items is scaled to m * (c / C) * (S / s), where the micro-batch has s of the step's S samples. Weighted by
their samples, as usual, the micro-batches then add up to the means of the whole step.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from pimm.datasets.loading.batches import MicroBatch
from pimm.parallel import Parallel


@runtime_checkable
class HasLossTerms(Protocol):
    """A model whose `loss` is the sum of several of its outputs, each a mean with a different count."""

    def loss_counts(self, batch: Any) -> Mapping[str, Tensor | float]:
        """For each of those outputs, what its mean divides by. It is called before the forward, on any device."""


class TermWeights:
    """The factors of one step. All ranks make it together."""

    def __init__(self, model: HasLossTerms, batches: Sequence[MicroBatch], parallel: Parallel) -> None:
        counts = [model.loss_counts(batch.data) for batch in batches]
        self._names = list(counts[0])
        rows = []
        for batch, by_name in zip(batches, counts, strict=True):
            numbers = [batch.samples, *(by_name[name] for name in self._names)]
            row = torch.stack(
                [torch.as_tensor(number).to(parallel.device, non_blocking=True).float() for number in numbers]
            )
            rows.append(row * bool(batch.samples))  # A filler counts nothing.
        table = torch.stack(rows)  # (micro-batches, 1 + terms)
        shares = (table / parallel.data.sum(table.sum(dim=0))).nan_to_num()
        factors = (shares[:, 1:] / shares[:, :1]).nan_to_num()
        self._factors = {id(batch): row for batch, row in zip(batches, factors, strict=True)}

    def apply(self, outputs: Mapping[str, Any], batch: MicroBatch) -> dict[str, Any]:
        """The micro-batch's outputs, with the terms and their sum scaled."""
        if missing := [name for name in self._names if name not in outputs]:
            raise TypeError(f"The model's loss_counts names {missing[0]!r}, which is not among its outputs.")
        factors = self._factors[id(batch)]
        terms = {name: outputs[name] * factor for name, factor in zip(self._names, factors, strict=True)}
        return {**outputs, **terms, "loss": sum(terms.values()), "loss_count": batch.samples}
