"""Forward and backward for one step, so that any split over micro-batches and ranks gives the same gradient.

Micro-batch i has the mean loss L_i over n_i items, and the step's gradient is that of sum(L_i * n_i) / sum(n_i).
The total is known only at the end. So each backward takes L_i * n_i / r, where the reference r is a power of two near
a typical n_i, which keeps float16 in range and is exact to undo. R ranks average their gradients, and so the result is
yet to be multiplied by the correction r * R / sum(n_i).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.device import Uploader
from pimm.engines.step.exchange import Exchange, Sums
from pimm.engines.step.loss_terms import HasLossTerms, TermWeights
from pimm.engines.step.numbers import Number, is_known_zero, over, times
from pimm.parallel import Parallel
from pimm.parallel.ddp import Replicas
from pimm.utils.events import is_scalar
from pimm.utils.memory import is_out_of_memory
from pimm.utils.nested import map_leaves
from pimm.utils.sample_seeds import running_samples
from pimm.utils.seeding import derive_seed, seed_all, seed_at
from pimm.utils.torch_compat import leaves_behind

Outputs = Mapping[str, Any]


class Attempt(NamedTuple):
    """What the passes of one step have in common."""

    model: nn.Module
    scaler: torch.amp.GradScaler | None
    #: The number of steps before this one.
    step: int
    #: Whether nothing may be read from the device.
    sync_free: bool
    id_rank: int = 0


@dataclass(slots=True)
class Totals:
    """What the micro-batches of a step came to."""

    #: The first micro-batch's, with each scalar averaged over this rank's part of the step.
    outputs: Outputs
    micro_outputs: Sequence[Outputs]
    #: The mean over the global batch, and its count.
    loss: Number
    count: Number
    #: This rank's count over the mean count of a rank.
    weight: Number
    #: What the gradients are yet to be multiplied by.
    correction: Number = 1
    is_signalled: bool = False


class Shortage(NamedTuple):
    """A step has run out of memory. `batch` is the one that did, or None if that was on another rank."""

    batch: MicroBatch | None
    message: str = ""
    #: Whether the other ranks know, and wait in no exchange.
    is_shared: bool = True


@dataclass(slots=True)
class _Passes:
    """What the micro-batches of a step have given so far."""

    first_outputs: Outputs = field(default_factory=dict)
    scalars: list[Outputs] = field(default_factory=list)
    counts: list[Number] = field(default_factory=list)
    loss_sum: Number = 0.0
    #: The loss of the backward pass that exchanges the gradients, once that has begun.
    last_loss: Tensor | None = None
    #: For a model whose loss has several terms.
    term_weights: TermWeights | None = None


class Accumulator:
    """Fills the gradients. Only one micro-batch at a time is on the device, with its outputs, beside the first's."""

    def __init__(self, parallel: Parallel, seed: int, signal: Callable[[], int]) -> None:
        self._parallel = parallel
        self._ranks = parallel.data
        self._seed = seed
        self._signal = signal
        self.upload = Uploader(parallel.device)
        #: r in the formula above. None until a step has had a count.
        self.reference: float | None = None
        self._seeks_reference = False
        self._model_with_terms = parallel.module if isinstance(parallel.module, HasLossTerms) else None

    def __call__(self, batches: Sequence[MicroBatch], attempt: Attempt) -> Totals | Shortage:
        """All ranks call this together."""
        if len(batches) > 1 or self._parallel.is_distributed:
            return self._in_parts(batches, attempt)
        try:
            return self._whole(batches[0], attempt)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return Shortage(batches[0], str(error))

    def _whole(self, batch: MicroBatch, attempt: Attempt) -> Totals:
        """A batch that is not split needs no weighting."""
        with running_samples(self._seed, attempt.step, batch.ids, attempt.id_rank):
            outputs, count = self._forward(batch, attempt)
            self._backward(outputs["loss"], count, attempt)
        weight = (count > 0) * 1
        return Totals(outputs, [outputs], times(_loss_of(outputs, attempt), weight), count, weight)

    def _in_parts(self, batches: Sequence[MicroBatch], attempt: Attempt) -> Totals | Shortage:
        passes = _Passes()
        if self._model_with_terms is not None:
            passes.term_weights = TermWeights(self._model_with_terms, batches, self._parallel)
        self._seeks_reference = self.reference is None and not attempt.sync_free
        shortage = self._run_passes(batches, attempt, passes)
        if shortage is not None and not self._can_abandon():
            return shortage._replace(is_shared=False)
        if shortage is not None:
            self._abandon(passes)
        sums = self._sum_over_ranks(passes, attempt, shortage is not None)
        if sums.out_of_memory:
            if isinstance(self._parallel.strategy, Replicas):
                self._parallel.strategy.recover()
            return shortage or Shortage(None)
        self._parallel.end_backward()
        return self._totals(passes, sums)

    def _run_passes(self, batches: Sequence[MicroBatch], attempt: Attempt, passes: _Passes) -> Shortage | None:
        for index, batch in enumerate(batches):
            if index:
                seed_all(seed_at(derive_seed(self._seed, "model", self._ranks.rank, index), attempt.step))
            try:
                self._run_pass(batch, attempt, passes, is_last=index == len(batches) - 1)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return Shortage(batch, str(error))
        return None

    def _run_pass(self, batch: MicroBatch, attempt: Attempt, passes: _Passes, is_last: bool) -> None:
        self._parallel.check_batch(batch.data, batch.ids)
        seeds = running_samples(self._seed, attempt.step, batch.ids, attempt.id_rank)
        with self._parallel.gradient_sync(is_last), seeds:
            outputs, count = self._forward(batch, attempt)
            if passes.term_weights is not None:
                outputs = passes.term_weights.apply(outputs, batch)
                count = batch.samples
            self._settle_reference(count)
            weighted = outputs["loss"].float() * (count / (self.reference or 1.0))
            if is_last:
                passes.last_loss = weighted
            self._backward(weighted, count, attempt)
        if not passes.counts:
            passes.first_outputs = dict(outputs) if is_last else _detached(outputs)
        passes.counts.append(count)
        passes.loss_sum = passes.loss_sum + times(_loss_of(outputs, attempt), count)
        passes.scalars.append(_detached({key: value for key, value in outputs.items() if is_scalar(value)}))

    def _forward(self, batch: MicroBatch, attempt: Attempt) -> tuple[Outputs, Number]:
        with self._parallel.autocast():
            outputs = attempt.model(self.upload(batch.data))
        _check_outputs(outputs)
        return outputs, _count_of(outputs, batch, attempt.sync_free)

    def _backward(self, loss: Tensor, count: Number, attempt: Attempt) -> None:
        if attempt.scaler is not None:
            loss = attempt.scaler.scale(loss)
        if not is_known_zero(count):
            return loss.backward()
        if not loss.requires_grad and self._parallel.needs_every_gradient:
            trained = [parameter for parameter in self._parallel.module.parameters() if parameter.requires_grad]
            loss = sum((parameter.sum() for parameter in trained), loss.new_zeros(()))
        with _gradients_zeroed(loss):
            loss.backward()

    def _settle_reference(self, count: Number) -> None:
        """In a run's first step, the ranks agree on the reference, by their first micro-batches."""
        if self._seeks_reference:
            self._seeks_reference = False
            mean = self._ranks.sum(torch.tensor(count, dtype=torch.float64)).item() / self._ranks.size
            self.reference = 2.0 ** round(math.log2(mean)) if mean else None

    def _can_abandon(self) -> bool:
        """Whether the gradients' exchange is the only one that other ranks can be waiting in."""
        parallel = self._parallel
        if not parallel.is_distributed:
            return True
        shares_statistics = any(isinstance(module, nn.SyncBatchNorm) for module in parallel.module.modules())
        return isinstance(parallel.strategy, Replicas) and self._ranks.copies == 1 and not shares_statistics

    def _abandon(self, passes: _Passes) -> None:
        """Take part in what the other ranks still do in this step."""
        self._settle_reference(0)
        if isinstance(self._parallel.strategy, Replicas):
            self._parallel.strategy.abandon_step(passes.last_loss)

    def _sum_over_ranks(self, passes: _Passes, attempt: Attempt, ran_out: bool) -> Sums:
        strategy = self._parallel.strategy
        if strategy is None:
            return Sums(passes.loss_sum, sum(passes.counts), 0, ran_out, np.zeros(0))
        part = Sums(passes.loss_sum, sum(passes.counts), bool(self._signal()), ran_out, strategy.usage())
        sums = Exchange(part, self._ranks, self._parallel.device, attempt.sync_free).result()
        strategy.note_usage(sums.usage)
        return sums

    def _totals(self, passes: _Passes, sums: Sums) -> Totals:
        ranks = self._ranks.size
        count = sum(passes.counts)
        outputs = passes.first_outputs
        if len(passes.counts) > 1:
            loss = over(passes.loss_sum, count)
            if not isinstance(loss, Tensor):
                loss = torch.full((), loss, device=self._parallel.device)
            outputs = {**outputs, **_averaged(passes.scalars, passes.counts), "loss": loss}
        weight = over(count * ranks, sums.items) if ranks > 1 else (count > 0) * 1
        correction = over((self.reference or 1.0) * ranks, sums.items)
        mean_loss = over(sums.loss, sums.items)
        return Totals(outputs, passes.scalars, mean_loss, sums.items, weight, correction, bool(sums.signalled))


def _check_outputs(outputs: Any) -> None:
    if not isinstance(outputs, dict | Mapping) or "loss" not in outputs:
        got = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise TypeError(f"The model must return a dict that holds 'loss', and it returned {got}.")
    loss = outputs["loss"]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(f"The model's 'loss' must be a tensor of one element, a mean, and it has {got}.")


def _loss_of(outputs: Outputs, attempt: Attempt) -> Number:
    return outputs["loss"] if attempt.sync_free else outputs["loss"].item()


def _count_of(outputs: Outputs, batch: MicroBatch, sync_free: bool) -> Number:
    """The number of items that the loss is the mean over: `loss_count`, or else the samples. 0 for a filler."""
    count = outputs.get("loss_count")
    if count is None or not batch.samples:
        return batch.samples
    if not is_scalar(count):
        raise TypeError(f"The model's 'loss_count' must be one number, and it is {count!r}.")
    if isinstance(count, Tensor) and sync_free:
        return count.detach().reshape(()).to(outputs["loss"].device, torch.float32, non_blocking=True, copy=True)
    if not isinstance(count, int | float):
        count = count.item()
    if not 0 <= count < math.inf:
        raise ValueError(f"The model's 'loss_count' must be finite and at least 0, and it is {count}.")
    return count


def _averaged(scalars: list[Outputs], counts: list[Number]) -> dict[str, Number]:
    """Each scalar's mean over the micro-batches that have it, weighted as the loss is."""
    means = {}
    for key in dict.fromkeys(key for outputs in scalars for key in outputs):
        pairs = [(outputs[key], count) for outputs, count in zip(scalars, counts, strict=True) if key in outputs]
        total_count = sum(count for _, count in pairs)
        if key == "loss_count":
            means[key] = total_count
        else:
            means[key] = over(sum(times(value, count) for value, count in pairs), total_count)
    return means


@contextmanager
def _gradients_zeroed(loss: Tensor) -> Iterator[None]:
    """Make a backward add zeros. A weight of 0 is not enough, since a mean over nothing has NaN for a gradient."""
    with ExitStack() as hooks:
        for leaf in leaves_behind(loss):
            hooks.enter_context(leaf.register_hook(torch.zeros_like))
        yield


def _detached(outputs: Outputs) -> Outputs:
    """A copy that keeps no graph alive, and that a later forward cannot overwrite, as one in a CUDA graph would."""
    return map_leaves(dict(outputs), lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf)
