"""Forward and backward for one step, so that any split over micro-batches and ranks gives the same gradient.

That gradient is the one of sum(loss * count) / sum(count). Each loss is weighted by its count over a reference count,
which keeps the weights near 1 and so fp16 in range. The true total is known only at the end, and is divided out then.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.device import Uploader
from pimm.engines.step import out_of_memory
from pimm.parallel import Parallel
from pimm.utils.events import is_scalar
from pimm.utils.nested import map_leaves
from pimm.utils.sample_seeds import running_samples
from pimm.utils.seeding import derive_seed, seed_all, seed_at


@dataclass(slots=True)
class Totals:
    """Its figures are numbers or, where the step reads nothing from the device, tensors."""

    outputs: Any  # The first micro-batch's, with each scalar averaged over this rank's part of the step.
    micro_outputs: list[dict[str, Any]]
    loss: Any  # The mean over the global batch.
    count: Any  # The global batch's count.
    weight: Any  # This rank's count over the mean count of a rank.
    correction: Any = 1  # What the gradients are yet to be multiplied by.
    signalled: Any = 0  # How many ranks have been asked to stop.


def _times(value: Any, count: Any) -> Any:
    """value * count, and 0 for a count of 0 even if the value is NaN."""
    if isinstance(value, torch.Tensor):
        value = value.detach().reshape(()).float()
    if isinstance(count, torch.Tensor):
        return torch.where(count > 0, value * count, 0)
    return value * count if count else 0.0


def _over(total: Any, count: Any) -> Any:
    if isinstance(count, torch.Tensor):
        return total / torch.where(count > 0, count, 1)
    return total / (count or 1)


@contextmanager
def _gradients_zeroed(loss: torch.Tensor) -> Iterator[None]:
    """Make a backward add zeros. A weight of 0 is not enough, since a mean over nothing has NaN for a gradient."""
    with ExitStack() as hooks:
        nodes, seen = [loss.grad_fn], set()
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [parent for parent, _ in node.next_functions]
                if hasattr(node, "variable"):
                    hooks.enter_context(node.variable.register_hook(torch.zeros_like))
        yield


def _detached(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that keeps no graph alive, and that a later forward cannot overwrite, as one in a CUDA graph would."""
    return map_leaves(dict(outputs), lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf)


def _scalars(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in outputs.items() if is_scalar(value)}


class Accumulator:
    """Fills the gradients. Only one micro-batch at a time is on the device, with its outputs, beside the first's."""

    def __init__(self, parallel: Parallel, seed: int, signal: Callable[[], int]) -> None:
        self.parallel, self.ranks, self.seed, self.signal = parallel, parallel.data, seed, signal
        self.upload = Uploader(parallel.device)
        #: A power of two, so that dividing by it and multiplying again is exact.
        self.reference: float | None = None
        self._running = 0

    def __call__(
        self, batches: Sequence[MicroBatch], step: int, scaler: Any, sync_free: bool, id_rank: int = 0
    ) -> Totals:
        """`step` counts those before this one. With `sync_free`, nothing is read from the device."""
        try:
            if len(batches) == 1 and not self.parallel.is_distributed:
                with running_samples(self.seed, step, batches[0].ids, id_rank):
                    return self._whole(batches[0], scaler, sync_free)
            totals = self._in_parts(batches, step, scaler, sync_free, id_rank)
        except RuntimeError as error:
            if out_of_memory.is_out_of_memory(error):
                raise out_of_memory.explained(self.parallel.cfg, step + 1, batches, batches[self._running]) from error
            raise
        finally:
            self._running = 0
        self.parallel.end_backward()
        return totals

    def _forward(self, batch: MicroBatch, sync_free: bool) -> tuple[Any, Any]:
        with self.parallel.autocast():
            outputs = self.parallel.model(self.upload(batch.data))
        if not isinstance(outputs, dict | Mapping) or "loss" not in outputs:
            got = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
            raise TypeError(f"The model must return a dict that holds 'loss', and it returned {got}.")
        loss, count = outputs["loss"], outputs.get("loss_count")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"The model's 'loss' must be a tensor of one element, a mean, and it has {got}.")
        if count is None or not batch.samples:
            return outputs, batch.samples
        if not is_scalar(count):
            raise TypeError(f"The model's 'loss_count' must be one number, and it is {count!r}.")
        if isinstance(count, torch.Tensor) and sync_free:
            return outputs, count.detach().reshape(()).to(loss.device, torch.float32, non_blocking=True, copy=True)
        count = count.item() if hasattr(count, "item") else count
        if not 0 <= count < math.inf:
            raise ValueError(f"The model's 'loss_count' must be finite and at least 0, and it is {count}.")
        return outputs, count

    def _backward(self, loss: torch.Tensor, count: Any, scaler: Any) -> None:
        if scaler is not None:
            loss = scaler.scale(loss)
        if isinstance(count, torch.Tensor) or count:
            return loss.backward()
        if not loss.requires_grad and self.parallel.needs_every_gradient:
            loss = sum(p.sum() for p in self.parallel.module.parameters() if p.requires_grad)  # type: ignore[assignment]
        with _gradients_zeroed(loss):
            loss.backward()

    def _whole(self, batch: MicroBatch, scaler: Any, sync_free: bool) -> Totals:
        """A batch that is not split needs no weighting."""
        outputs, count = self._forward(batch, sync_free)
        self._backward(outputs["loss"], count, scaler)
        weight = (count > 0) * 1
        loss = _times(outputs["loss"] if sync_free else outputs["loss"].item(), weight)
        return Totals(outputs, [outputs], loss, count, weight)

    def _in_parts(self, batches: Sequence[MicroBatch], step: int, scaler: Any, sync_free: bool, id_rank: int) -> Totals:
        scalars, counts, exchange = [], [], None
        first: dict[str, Any] = {}
        signalled: Any = 0
        loss_sum: Any = 0.0
        for index, batch in enumerate(batches):
            self._running, is_last = index, index == len(batches) - 1
            if index:
                seed_all(seed_at(derive_seed(self.seed, "model", self.ranks.rank, index), step))
            self.parallel.check_batch(batch.data, batch.ids)
            with self.parallel.gradient_sync(is_last), running_samples(self.seed, step, batch.ids, id_rank):
                outputs, count = self._forward(batch, sync_free)
                loss = outputs["loss"]
                counts.append(count)
                loss_sum = loss_sum + _times(loss if sync_free else loss.item(), count)
                if self.reference is None and not sync_free:
                    self._set_reference(count)
                if is_last and self.parallel.is_distributed:  # Travels while the backward runs.
                    sums = self._stack([loss_sum, sum(counts), bool(self.signal())])
                    exchange = dist.all_reduce(sums, async_op=True)
                self._backward(loss.float() * (count / (self.reference or 1.0)), count, scaler)
            scalars.append(_detached(_scalars(outputs)))
            if not index:
                first = dict(outputs) if is_last else _detached(outputs)
            del outputs, loss
        own = total = sum(counts)
        merged = first | self._averaged(scalars, counts, _over(loss_sum, own)) if len(batches) > 1 else first
        if exchange is not None:
            exchange.wait()
            loss_sum, total, signalled = sums.float().unbind() if sync_free else sums.tolist()
        weight = _over(own * self.ranks.size, total) if self.ranks.size > 1 else (own > 0) * 1
        correction = _over((self.reference or 1.0) * self.ranks.size, total)
        return Totals(merged, scalars, _over(loss_sum, total), total, weight, correction, signalled)

    def _set_reference(self, count: float) -> None:
        mean = self.ranks.sum(torch.tensor(count, dtype=torch.float64)).item() / self.ranks.size
        self.reference = 2.0 ** round(math.log2(mean)) if mean else None

    def _stack(self, values: list[Any]) -> torch.Tensor:
        """In float64 on the device. Filling it there needs no copy from the host, which would block."""
        options: Any = {"device": self.parallel.device, "dtype": torch.float64}
        parts = [own.to(**options) if torch.is_tensor(own) else torch.full((), own, **options) for own in values]
        return self.ranks.counted_once(torch.stack(parts))

    def _averaged(self, scalars: list[dict[str, Any]], counts: list[Any], loss: Any) -> dict[str, Any]:
        means = {}
        for key in dict.fromkeys(key for own in scalars for key in own):
            pairs = [(own[key], count) for own, count in zip(scalars, counts, strict=True) if key in own]
            total = sum(count for _, count in pairs)
            means[key] = total if key == "loss_count" else _over(sum(_times(*pair) for pair in pairs), total)
        return means | {"loss": loss if torch.is_tensor(loss) else torch.full((), loss, device=self.parallel.device)}
