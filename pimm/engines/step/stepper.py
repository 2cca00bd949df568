"""One optimizer update: gradients, `after_backward`, the check for NaN, clipping, optimizer and scheduler.

With a fused optimizer, forward and backward read nothing from the device. In fp32 and bf16 the rest does not either.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.build.optimization import Optimization
from pimm.engines.loop.progress import StepResult, TrainState
from pimm.engines.step.buffers import BufferBackup
from pimm.engines.step.finite import StickyFlag, fault, gradient_norm
from pimm.engines.step.gradients import Accumulator, Totals
from pimm.parallel import Parallel
from pimm.parallel.dtensors import local
from pimm.utils import comm, torch_compat

logger = logging.getLogger("pimm")

SKIPPED_TAG = "train/skipped_steps"
# fp16 gradients that overflow even at this loss scale are not overflowing because of the scale.
_LEAST_SCALE = 2.0**-10
_WARNINGS_SHOWN = 10


class Stepper:
    """Reads `state`, and never writes it. `signal` tells whether this rank has been asked to stop."""

    def __init__(
        self,
        cfg: Any,
        parallel: Parallel,
        optimization: Optimization,
        state: TrainState,
        signal: Callable[[], int] = int,
    ) -> None:
        self.parallel, self.optimization, self.state = parallel, optimization, state
        self.accumulate = Accumulator(parallel, cfg.seed, signal)
        self.skipped = 0
        #: Each sees every step's result before the update, and may return False to have it skipped.
        self.update_checks: list[Callable[[StepResult], bool]] = []
        self._clip, self._skips_faults, self._empties_cache = cfg.clip_grad, cfg.on_nonfinite == "skip", cfg.empty_cache
        self._flag = StickyFlag(parallel.device, parallel.data)
        self._buffers = BufferBackup(parallel.module)
        self._is_warm = False

    def __call__(
        self,
        batches: Sequence[MicroBatch],
        after_backward: Callable[[dict[str, Any]], None],
        weight: float = 1.0,
        id_rank: int = 0,
    ) -> StepResult:
        """`after_backward` gets the model's outputs, once the gradient is whole and unscaled."""
        optimizer, scaler = self.optimization.optimizer, self.optimization.scaler
        # The first update is always read: a blocked one would leave a fused optimizer's new state uninitialised.
        sync_free = self._is_warm and not self._skips_faults and torch_compat.can_skip_on_device(optimizer)
        optimizer.zero_grad()
        if self._buffers.places:
            if self.parallel.is_sharded:  # DDP does this itself.
                self.parallel.broadcast_buffers()
            self._buffers.save()
        totals = self.accumulate(batches, self.state.global_step, scaler, sync_free, id_rank)
        if weight != 1:
            totals.correction = totals.correction * weight
        if scaler is not None:
            scaler.unscale_(optimizer)
            if self.parallel.data.copies > 1:  # torch tells only the ranks on the first gradient's mesh.
                for flag in torch_compat.overflow_flags(scaler, optimizer):
                    comm.all_reduce(flag, "max")
        if isinstance(totals.correction, Tensor) or totals.correction != 1:
            _multiply(self._gradients(), totals.correction)
        after_backward(totals.outputs)

        gradients = self._gradients()
        result = StepResult(totals.micro_outputs, totals.weight, gradient_norm(gradients, self.parallel.device))
        result.loss = totals.loss
        # After an fp16 overflow the scheduler must stay, which only the host can see to.
        if sync_free and scaler is None:
            result.is_skipped = not self._guard_on_device(totals, result.grad_norm, batches)
        else:
            result.is_skipped = not self._should_update(totals, result, batches)
        for allows in self.update_checks:
            result.is_skipped |= not allows(result)
        if result.is_skipped:
            self._buffers.restore()
            self.skipped += 1
        else:
            self._update(gradients, result.grad_norm)
        if scaler is not None:
            scaler.update()
        if self._empties_cache:
            torch.cuda.empty_cache()
        return result

    def pass_over(self) -> StepResult:
        """Count a step that is not run."""
        self.skipped += 1
        return StepResult(is_skipped=True)

    def _gradients(self) -> list[Tensor]:
        return [gradient for parameter in self.optimization.parameters() if (gradient := parameter.grad) is not None]

    def _should_update(self, totals: Totals, result: StepResult, batches: Sequence[MicroBatch]) -> bool:
        """Reads the device. Every rank holds the same totals and the same norm, so all decide alike."""
        result.is_signalled, scaler = bool(totals.signalled), self.optimization.scaler
        if not totals.count:
            return False
        loss_is_finite = math.isfinite(totals.loss)
        if loss_is_finite and math.isfinite(result.grad_norm.item()):
            return True
        if loss_is_finite and scaler is not None and scaler.get_scale() > _LEAST_SCALE:
            return False  # An ordinary fp16 overflow.
        what, step = "gradient" if loss_is_finite else "loss", self.state.global_step + 1
        if not self._skips_faults:
            self._buffers.restore()
            raise fault(step, what, _ids(batches), self.parallel.data)
        if self.skipped < _WARNINGS_SHOWN and self.parallel.is_main:
            logger.warning(f"The {what} is not finite at step {step}, which is skipped. {SKIPPED_TAG} counts these.")
        result.is_faulty = True
        return False

    def _guard_on_device(self, totals: Totals, norm: Tensor, batches: Sequence[MicroBatch]) -> bool:
        """Have the optimizer itself leave out a bad or empty step. False if the host knows the step to be empty."""
        if not isinstance(totals.count, Tensor) and not totals.count:
            return False
        bad, empty = (~(norm.isfinite() & totals.loss.isfinite())).float(), None
        if isinstance(totals.count, Tensor):  # A mean over nothing has NaN for a gradient, which is no fault.
            empty = (totals.count == 0).float()
            bad = bad * (1 - empty)
        blocked = self._flag.guard(bad, empty, self.state.global_step + 1, _ids(batches))
        torch_compat.skip_on_device(self.optimization.optimizer, blocked)
        return True

    def _update(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self._clip is not None:
            _multiply(gradients, (self._clip / (norm + 1e-6)).clamp(max=1.0))
        self.optimization.optimizer.step()
        # A stream may outlast the length that it stated, and `OneCycleLR` refuses to step beyond its end.
        if self.state.total_steps is None or self.state.global_step < self.state.total_steps:
            self.optimization.scheduler.step()
        self._is_warm = True

    def check(self) -> None:
        """Learn what the device has blocked. All ranks call this together."""
        self.skipped += self._flag.check()

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "is_warm": self._is_warm, "reference": self.accumulate.reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self._is_warm, self.accumulate.reference = state["skipped"], state["is_warm"], state["reference"]


def _multiply(gradients: list[Tensor], factor: Any) -> None:
    if gradients:
        torch_compat.foreach_mul_([local(gradient) for gradient in gradients], factor)


def _ids(batches: Sequence[MicroBatch]) -> list[Any]:
    return [sample for batch in batches for sample in batch.ids]
