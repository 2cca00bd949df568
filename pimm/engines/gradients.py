"""Forward and backward for one step, so that any split over micro-batches and ranks gives the same gradient.

That gradient is the one of sum(loss * count) / sum(count). Each loss is weighted by its count over a reference count,
which keeps the weights near 1 and so fp16 in range. The true total is known only at the end, and is divided out then.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from pimm.engines import shortcuts
from pimm.utils import comm
from pimm.utils.seeding import derive_seed, seed_all, seed_at

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase


@dataclass(slots=True)
class Totals:
    """Numbers or, where the step does not wait for the device, tensors."""

    loss: Any  # The mean over the global batch. None where one that is not finite shows in the gradient.
    count: Any  # The global batch's count.
    share: Any  # This rank's count over the mean count of a rank.
    correction: Any  # What the gradients are yet to be multiplied by, if anything.


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float) or (getattr(value, "size", None) == 1 and value.dtype.kind in "biuf")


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


class Accumulator:
    """Fills the gradients, `trainer.micro_outputs` and `comm_info["model_output_dict"]`."""

    def __init__(self, trainer: "TrainerBase") -> None:
        self.trainer = trainer
        self.world_size = comm.get_world_size()
        #: A power of two, so that dividing by it and multiplying again is exact.
        self.reference: float | None = None
        #: Whether the model states no `loss_count`, as the ranks found along with the reference.
        self.counts_samples = False
        self._is_on_gloo = self.world_size > 1 and trainer.device.type == "cpu"
        self._own_loss = 0.0
        self._uses_autocast = trainer.cfg.enable_amp
        self._no_sync = getattr(trainer.model, "no_sync", nullcontext)

    def __call__(self, batches: list[Any], samples: list[int], waits: bool) -> Totals:
        """`waits` allows reading from the device."""
        if len(batches) == 1 and self.world_size == 1:
            return self._whole(batches[0], samples[0], waits)
        return self._in_parts(batches, samples, waits)

    def _forward(self, batch: Any, samples: int, waits: bool) -> tuple[Any, Any]:
        if self._uses_autocast:
            with self.trainer.autocast():
                outputs = self.trainer.model(batch)
        else:
            outputs = self.trainer.model(batch)
        if not (type(outputs) is dict or isinstance(outputs, Mapping)) or "loss" not in outputs:
            got = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
            raise TypeError(f"The model must return a dict that holds 'loss', and it returned {got}.")
        loss, count = outputs["loss"], outputs.get("loss_count")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"The model's 'loss' must be a tensor of one element, a mean, and it has {got}.")
        if count is None or not samples:
            return outputs, samples
        if not is_scalar(count):
            raise TypeError(f"The model's 'loss_count' must be one number, and it is {count!r}.")
        if isinstance(count, torch.Tensor) and not waits:
            return outputs, count.detach().reshape(()).to(loss.device, torch.float32, non_blocking=True)
        count = count.item() if hasattr(count, "item") else count
        if not 0 <= count < math.inf:
            raise ValueError(f"The model's 'loss_count' must be finite and at least 0, and it is {count}.")
        return outputs, count

    def _backward(self, loss: torch.Tensor, count: Any) -> None:
        if self.trainer.scaler is not None:
            loss = self.trainer.scaler.scale(loss)
        if isinstance(count, torch.Tensor) or count:
            return shortcuts.backward(loss)
        if not loss.requires_grad and not self.trainer.cfg.find_unused_parameters and not self.trainer.is_sharded:
            loss = sum(p.sum() for p in self.trainer.module.parameters() if p.requires_grad)  # type: ignore[assignment]
        with _gradients_zeroed(loss):
            loss.backward()

    def _whole(self, batch: Any, samples: int, waits: bool) -> Totals:
        outputs, count = self._forward(batch, samples, waits)
        loss = outputs["loss"]
        self._backward(loss, count)
        self.trainer.micro_outputs = [outputs]
        self.trainer.comm_info["model_output_dict"] = outputs
        if waits:
            return Totals(loss.item(), count, 1, None) if count else Totals(0.0, 0, 0, None)
        return Totals(_times(loss, (count > 0) * 1), count, (count > 0) * 1, None)

    def _in_parts(self, batches: list[Any], samples: list[int], waits: bool) -> Totals:
        trainer = self.trainer
        results, counts, exchange = [], [], None
        loss_sum: Any = 0.0
        for index, batch in enumerate(batches):
            is_last = index == len(batches) - 1
            if index:
                seed_all(seed_at(derive_seed(trainer.cfg.seed, "model", comm.get_rank(), index), trainer.global_step))
            with nullcontext() if is_last else self._no_sync():
                outputs, count = self._forward(batch, samples[index], waits)
                loss = outputs["loss"]
                results.append(outputs)
                counts.append(count)
                loss_sum = loss_sum + _times(loss.item() if waits else loss, count)
                if self.reference is None and waits:
                    self._set_reference(count, "loss_count" in outputs)
                weight = count / (self.reference or 1.0)
                if self._knows_total(outputs, waits):
                    weight = weight if math.isfinite(loss_sum) else math.nan  # The gradient tells the other ranks.
                elif is_last and self.world_size > 1:  # Travels while the backward runs.
                    totals = self._stack([loss_sum, sum(counts), bool(trainer.job.signals.number)])
                    exchange = dist.all_reduce(totals, async_op=True)
                self._backward(loss if isinstance(weight, float) and weight == 1 else loss.float() * weight, count)
        own = total = sum(counts)
        self._publish(results, counts, mean := _over(loss_sum, own))
        if exchange is not None:
            exchange.wait()
            loss_sum, total, signalled = totals.tolist() if waits else totals.float().unbind()
            mean = _over(loss_sum, total)
            if waits and signalled:
                trainer.meetings.meet_soon()
        elif self.world_size > 1:
            mean, total = None, trainer.step_samples
            self._own_loss = loss_sum
        share = _over(own * self.world_size, total) if self.world_size > 1 else (own > 0) * 1
        return Totals(mean, total, share, _over((self.reference or 1.0) * self.world_size, total))

    def _knows_total(self, outputs: Any, waits: bool) -> bool:
        """Whether the count is that of the step's samples. Over gloo, asking would cost as much as a small gradient."""
        trainer = self.trainer
        if not (self.counts_samples and waits and trainer.feed.counts_samples and self._is_on_gloo):
            return False
        if "loss_count" in outputs:
            raise ValueError(
                "The model returns 'loss_count', unlike at the first step. On several ranks, always return it."
            )
        return True

    def loss_is_finite(self) -> bool:
        """For `Totals` without a loss. All ranks call this together."""
        return not comm.any_rank(not math.isfinite(self._own_loss))

    def _set_reference(self, count: float, is_stated: bool) -> None:
        total, stated = comm.all_reduce(torch.tensor([count, is_stated], dtype=torch.float64)).tolist()
        mean, self.counts_samples = total / self.world_size, bool(total and not stated)
        self.reference = 2.0 ** round(math.log2(mean)) if mean else None

    def _stack(self, values: list[Any]) -> torch.Tensor:
        device = self.trainer.device
        if device.type == "cpu" and not any(isinstance(value, torch.Tensor) for value in values):
            return torch.tensor(values, dtype=torch.float64)
        # Filling on the device needs no copy from the host, which would block.
        parts = [v if isinstance(v, torch.Tensor) else torch.full((), float(v), device=device) for v in values]
        return torch.stack([part.double() for part in parts])

    def _publish(self, results: list[Any], counts: list[Any], loss: Any) -> None:
        """The first micro-batch's outputs, with each scalar averaged over this rank's part of the step."""
        merged = dict(results[0])
        if len(results) > 1:
            for key in dict.fromkeys(key for outputs in results for key in outputs if key != "loss"):
                pairs = [(own[key], n) for own, n in zip(results, counts, strict=True) if is_scalar(own.get(key))]
                if pairs and key == "loss_count":
                    merged[key] = sum(counts)
                elif pairs:
                    merged[key] = _over(sum(_times(*pair) for pair in pairs), sum(n for _, n in pairs))
            merged["loss"] = loss if torch.is_tensor(loss) else torch.full((), loss, device=self.trainer.device)
        self.trainer.micro_outputs = results
        self.trainer.comm_info["model_output_dict"] = merged
