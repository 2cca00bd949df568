"""One update of the weights: gradients, `after_backward`, the check for NaN, clipping, optimizer and scheduler.

With a fused optimizer, forward and backward read nothing from the device. In fp32 and bf16 the rest does not either.
"""

import logging
import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pimm.config import Config
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.engines.loop.progress import Progress
from pimm.engines.step import out_of_memory
from pimm.engines.step.buffers import BufferBackup
from pimm.engines.step.finite import StickyFlag, fault, gradient_norm
from pimm.engines.step.gradients import Accumulator, Attempt, Outputs, Shortage, Totals
from pimm.engines.step.numbers import Number, is_known_zero
from pimm.optim.restoring import Scheduler
from pimm.parallel import Parallel
from pimm.parallel.dtensors import local
from pimm.utils import comm, torch_compat
from pimm.utils.errors import NoUpdateError
from pimm.utils.memory import release_memory
from pimm.utils.seeding import derive_seed, seed_all, seed_at

logger = logging.getLogger("pimm")

SKIPPED_TAG = "train/skipped_steps"
SPLIT_TAG = "train/split_steps"
# fp16 gradients that overflow even at this loss scale are not overflowing because of the scale.
_LEAST_SCALE = 2.0**-10
_WARNINGS_SHOWN = 10


class Trainable(NamedTuple):
    """What a step works on. Hooks may replace any of it, so it is handed over at each step."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: Scheduler
    #: None except under float16.
    scaler: torch.amp.GradScaler | None = None


@dataclass(slots=True)
class StepResult:
    """What a step came to on this rank. Where the step reads nothing from the device, its numbers are tensors."""

    #: Of each micro-batch, at least the outputs that are one number.
    micro_outputs: Sequence[Outputs] = ()
    #: This rank's weight in the step's metrics: its count over the mean count of a rank.
    weight: Number = 1
    #: The L2 norm of the whole gradient, before clipping. None under a `run_step` of the user's.
    grad_norm: Tensor | None = None
    #: The mean over the global batch, which all ranks share. None under a `run_step` of the user's.
    loss: Number | None = None
    #: Whether some rank has received a signal. All ranks have the same answer.
    is_signalled: bool = False
    #: Whether the weights were left alone, and whether a NaN or an infinity was the reason.
    is_skipped: bool = False
    is_faulty: bool = False
    #: Whether it ran in smaller micro-batches, for lack of memory.
    is_split: bool = False

    @property
    def is_custom(self) -> bool:
        """Whether a subclass's own `run_step` made the update, and not the `Stepper`."""
        return self.grad_norm is None


def _cannot_reload(halvings: int) -> None:
    return None


def _no_signal() -> int:
    return 0


class Stepper:
    """Makes the updates. It reads `progress`, and never writes it. `signal` tells whether this rank is to stop."""

    def __init__(
        self, cfg: Config, parallel: Parallel, progress: Progress, signal: Callable[[], int] = _no_signal
    ) -> None:
        self._cfg = cfg
        self._parallel = parallel
        self._progress = progress
        self._clip = cfg.clip_grad
        self._skips_faults = cfg.on_nonfinite == "skip"
        self._empties_cache = cfg.empty_cache
        self._model_seed = derive_seed(cfg.seed, "model", parallel.data_rank, 0)
        self._flag = StickyFlag(parallel.device, parallel.data)
        self._buffers = BufferBackup(parallel.module)
        self._is_warm = False
        self.accumulate = Accumulator(parallel, cfg.seed, signal)
        self.skipped_steps = 0
        self.split_steps = 0
        self.splits = out_of_memory.SplitPlan()
        #: Called whenever `splits` has grown, to keep it for a resume.
        self.on_split: Callable[[], None] = lambda: None
        #: Whether the batches come from the default collate, whose clouds can be cut.
        self.has_default_collate = False
        #: Each sees every step's result before the update, and may return False to have it skipped.
        self.update_checks: list[Callable[[StepResult], bool]] = []

    def prepare(self) -> None:
        """Follow what hooks have frozen or thawed, and seed the generators for the model."""
        self._parallel.begin_step()
        seed_all(seed_at(self._model_seed, self._progress.global_step))

    def __call__(
        self,
        step: Step,
        trainable: Trainable,
        after_backward: Callable[[Outputs], None],
        reload: out_of_memory.Reload | None = None,
    ) -> StepResult:
        """Make one update. `after_backward` gets the model's outputs, once the gradient is whole and unscaled."""
        optimizer = trainable.optimizer
        # The first update is always read: a blocked one would leave a fused optimizer's new state uninitialised.
        sync_free = self._is_warm and not self._skips_faults and torch_compat.can_skip_on_device(optimizer)
        attempt = Attempt(trainable.model, trainable.scaler, self._progress.global_step, sync_free, step.id_rank)
        self._save_buffers()
        totals = self._fill_gradients(step.micro_batches, attempt, optimizer, reload or _cannot_reload)
        self._unscale(trainable, totals.correction if step.weight == 1 else totals.correction * step.weight)
        after_backward(totals.outputs)

        gradients = _gradients_of(optimizer)
        norm = gradient_norm(gradients, self._parallel.device)
        result = StepResult(totals.micro_outputs, totals.weight, norm, totals.loss, totals.is_signalled)
        if self.splits.halvings(attempt.step + 1):
            result.is_split = True
            self.split_steps += 1
        # After an fp16 overflow the scheduler must stay, which only the host can see to.
        if sync_free and trainable.scaler is None:
            result.is_skipped = not self._guard_on_device(totals, norm, step, optimizer)
        else:
            self._check_on_host(totals, norm, step, trainable.scaler, result)
        for allows in self.update_checks:
            result.is_skipped |= not allows(result)

        if result.is_skipped:
            self._buffers.restore()
            self.skipped_steps += 1
        else:
            self._update(trainable, gradients, norm)
        if trainable.scaler is not None:
            trainable.scaler.update()
        if self._empties_cache:
            torch.cuda.empty_cache()
        return result

    def count_skipped_step(self) -> StepResult:
        """Count a step that is not run."""
        self.skipped_steps += 1
        return StepResult(is_skipped=True)

    def check(self) -> None:
        """Learn what the device has blocked. All ranks call this together."""
        self.skipped_steps += self._flag.check()

    def check_any_update(self) -> None:
        """At the end of training: raise if no step has changed the weights."""
        progress = self._progress
        never_updated = not progress.updates or self.skipped_steps == progress.global_step
        if progress.trains and progress.global_step and never_updated:
            raise NoUpdateError(
                f"None of the {progress.global_step} steps updated the weights. Each was skipped, for a loss_count of "
                "0, a value that is not finite, an fp16 overflow or skip_steps. Check the labels and the loss."
            )

    def tags(self) -> dict[str, int]:
        """The counts that are above 0."""
        counts = {SKIPPED_TAG: self.skipped_steps, SPLIT_TAG: self.split_steps}
        return {tag: count for tag, count in counts.items() if count}

    def _save_buffers(self) -> None:
        if self._buffers.places:
            if self._parallel.is_sharded:  # DDP does this itself.
                self._parallel.broadcast_buffers()
            self._buffers.save()

    def _fill_gradients(
        self,
        batches: list[MicroBatch],
        attempt: Attempt,
        optimizer: torch.optim.Optimizer,
        reload: out_of_memory.Reload,
    ) -> Totals:
        """Run the micro-batches. If they do not fit, throw the gradients away and run them in halves."""
        contents = [copy(batch.data) if type(batch.data) is dict else batch.data for batch in batches]

        def split(halvings: int) -> list[MicroBatch]:
            # The model may have changed the dicts that it was given.
            unchanged = [replace(batch, data=data) for batch, data in zip(batches, contents, strict=True)]
            pieces = out_of_memory.split(unchanged, halvings, reload, self.has_default_collate)
            return [replace(piece, data=copy(piece.data)) for piece in pieces]

        while True:
            halvings = self.splits.halvings(attempt.step + 1)
            pieces = batches
            if halvings:
                pieces = out_of_memory.with_fillers(split(halvings))
                self.prepare()
            optimizer.zero_grad()
            outcome = self.accumulate(pieces, attempt)
            if isinstance(outcome, Totals):
                return outcome
            optimizer.zero_grad()
            release_memory()
            self._buffers.restore()
            self._plan_split(outcome, pieces, partial(split, halvings + 1))

    def _plan_split(
        self, shortage: Shortage, pieces: list[MicroBatch], split_finer: Callable[[], list[MicroBatch]]
    ) -> None:
        """Have the step split further. Raises on all ranks if that is not wanted or cannot help."""
        step = self._progress.global_step + 1
        refusal = None
        if shortage.batch is not None and not self._can_split(shortage.batch, pieces, split_finer):
            refusal = f"{out_of_memory.explain(self._cfg, step, pieces, shortage.batch)}\n{shortage.message}"
        if shortage.is_shared:
            refusal = comm.first_of(refusal)
        if refusal is not None:
            raise torch.OutOfMemoryError(refusal)
        self.splits.split_further(step)
        self.on_split()
        if not shortage.is_shared:
            raise out_of_memory.RestartNeeded(
                f"Step {step} ran out of memory on rank {comm.get_rank()}, while other ranks wait for it. The step is "
                "marked to run in smaller micro-batches. Resume the run, with resume=auto."
            )
        logger.info(f"Step {step} ran out of memory, and runs again in smaller micro-batches. See {SPLIT_TAG}.")

    def _can_split(
        self, failed: MicroBatch, pieces: list[MicroBatch], split_finer: Callable[[], list[MicroBatch]]
    ) -> bool:
        if self._cfg.on_out_of_memory != "split" or failed.samples == 1:
            return False
        return len(split_finer()) > sum(1 for piece in pieces if piece.samples)

    def _unscale(self, trainable: Trainable, correction: Number) -> None:
        if trainable.scaler is not None:
            trainable.scaler.unscale_(trainable.optimizer)
            if self._parallel.data.copies > 1:  # torch tells only the ranks on the first gradient's mesh.
                for flag in torch_compat.overflow_flags(trainable.scaler, trainable.optimizer):
                    comm.all_reduce(flag, "max")
        if isinstance(correction, Tensor) or correction != 1:
            _multiply(_gradients_of(trainable.optimizer), correction)

    def _check_on_host(
        self, totals: Totals, norm: Tensor, step: Step, scaler: torch.amp.GradScaler | None, result: StepResult
    ) -> None:
        """Mark `result` as skipped, or raise. Every rank holds the same totals and norm, so all decide alike."""
        if not totals.count:
            result.is_skipped = True
            return
        loss_is_finite = math.isfinite(totals.loss)
        if loss_is_finite and math.isfinite(norm.item()):
            return
        result.is_skipped = True
        if loss_is_finite and scaler is not None and scaler.get_scale() > _LEAST_SCALE:
            return  # An ordinary fp16 overflow.
        what = "gradient" if loss_is_finite else "loss"
        number = self._progress.global_step + 1
        if not self._skips_faults:
            self._buffers.restore()
            raise fault(number, what, step.ids(), self._parallel.data)
        if self.skipped_steps < _WARNINGS_SHOWN and self._parallel.is_main:
            logger.warning(f"The {what} is not finite at step {number}, which is skipped. {SKIPPED_TAG} counts these.")
        result.is_faulty = True

    def _guard_on_device(self, totals: Totals, norm: Tensor, step: Step, optimizer: torch.optim.Optimizer) -> bool:
        """Have the optimizer itself leave out a bad or empty step. False if the host knows the step to be empty."""
        if is_known_zero(totals.count):
            return False
        assert isinstance(totals.loss, Tensor)
        bad = (~(norm.isfinite() & totals.loss.isfinite())).float()
        empty = None
        if isinstance(totals.count, Tensor):  # A mean over nothing has NaN for a gradient, which is no fault.
            empty = (totals.count == 0).float()
            bad = bad * (1 - empty)
        blocked = self._flag.guard(bad, empty, self._progress.global_step + 1, step.ids())
        torch_compat.skip_on_device(optimizer, blocked)
        return True

    def _update(self, trainable: Trainable, gradients: list[Tensor], norm: Tensor) -> None:
        if self._clip is not None:
            _multiply(gradients, (self._clip / (norm + 1e-6)).clamp(max=1.0))
        trainable.optimizer.step()
        # A stream may outlast the length that it stated, and `OneCycleLR` refuses to step beyond its end.
        if self._progress.total_steps is None or self._progress.global_step < self._progress.total_steps:
            trainable.scheduler.step()
        self._is_warm = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": self.skipped_steps,
            "split": self.split_steps,
            "splits": self.splits.to_json(),
            "is_warm": self._is_warm,
            "reference": self.accumulate.reference,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped_steps = state["skipped"]
        self.split_steps = state.get("split", 0)
        if "splits" in state:
            self.splits.add_json(state["splits"])
        self._is_warm = state["is_warm"]
        self.accumulate.reference = state["reference"]


def _gradients_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return [gradient for gradient in gradients if gradient is not None]


def _multiply(gradients: list[Tensor], factor: Number) -> None:
    if gradients:
        torch_compat.foreach_mul_([local(gradient) for gradient in gradients], factor)
