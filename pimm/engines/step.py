"""One optimizer update: gradients, `after_backward`, the check for NaN, clipping, optimizer and scheduler.

With a fused optimizer in fp32 or bf16 it reads nothing from the device. Otherwise it reads the loss and one flag.
"""

import logging
import math
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from pimm.engines import shortcuts
from pimm.engines.finite import GradientCheck, StickyFlag, fault
from pimm.engines.gradients import Accumulator, Totals
from pimm.engines.parallel import broadcast_buffers, saved_buffers

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase

logger = logging.getLogger("pimm")

SKIPPED_TAG = "train/skipped_steps"
# fp16 gradients that overflow even at this loss scale are not overflowing because of the scale.
_LEAST_SCALE = 2.0**-10


class BufferBackup:
    """The model's buffers as they were before the step, for a step that turns out to be skipped."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.places = [(owner, name) for owner, name, _ in saved_buffers(module)]
        self._saved: list[tuple[torch.nn.Module, str]] = []
        self._copies: list[torch.Tensor] = []

    def save(self) -> None:
        # A lazy one gets its shape in the first forward.
        self._saved = [place for place in self.places if (own := getattr(*place)) is not None and not is_lazy(own)]
        live = [getattr(owner, name).detach() for owner, name in self._saved]
        if live and [(t.shape, t.dtype) for t in live] == [(t.shape, t.dtype) for t in self._copies]:
            torch._foreach_copy_(self._copies, live)
        else:
            self._copies = [tensor.clone() for tensor in live]

    def restore(self) -> None:
        for (owner, name), copy in zip(self._saved, self._copies, strict=True):
            if getattr(getattr(owner, name), "shape", None) == copy.shape:
                getattr(owner, name).detach().copy_(copy)
            else:
                setattr(owner, name, copy.clone())


class Stepper:
    def __init__(self, trainer: "TrainerBase") -> None:
        self.trainer = trainer
        cfg, optimizer = trainer.cfg, trainer.optimizer
        self.accumulate = Accumulator(trainer)
        self.skipped = 0
        self.never_waits = (
            bool(optimizer.defaults.get("fused"))
            and getattr(optimizer, "_step_supports_amp_scaling", False)
            and trainer.scaler is None
            and cfg.on_nonfinite == "error"
        )
        self._flag = StickyFlag(trainer.device)
        self._check = GradientCheck(trainer.device, trainer.is_sharded)
        self._buffers = BufferBackup(trainer.module)
        self._clip, self._skips_faults, self._empties_cache = cfg.clip_grad, cfg.on_nonfinite == "skip", cfg.empty_cache
        self._has_own_zero_grad = type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad
        self._is_warm = False

    def __call__(self, batches: list[Any]) -> None:
        trainer = self.trainer
        # The first update is always read: a blocked one would leave a fused optimizer's new state uninitialised.
        waits = not (self.never_waits and self._is_warm)
        parameters = [parameter for group in trainer.optimizer.param_groups for parameter in group["params"]]
        if self._has_own_zero_grad:
            trainer.optimizer.zero_grad()
        else:
            for parameter in parameters:
                parameter.grad = None
        if self._buffers.places:
            if trainer.is_sharded:  # DDP does this itself.
                broadcast_buffers(trainer.module)
            if waits or not trainer.is_distributed:
                self._buffers.save()
        totals = self.accumulate(batches, trainer.micro_samples, waits)
        trainer.step_share = trainer.mean_share = totals.share
        if trainer.scaler is not None:
            trainer.scaler.unscale_(trainer.optimizer)
        if totals.correction is not None:
            self._correct(parameters, totals.correction)
        trainer.after_backward()
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if self._admit(totals, gradients) if waits else self._admit_on_device(totals, gradients):
            self._update(parameters)
        else:
            self._skip()
        if trainer.scaler is not None:
            trainer.scaler.update()
        if self._empties_cache:
            torch.cuda.empty_cache()

    def _correct(self, parameters: list[torch.Tensor], correction: Any) -> None:
        if isinstance(correction, torch.Tensor) or correction != 1:
            gradients = [
                p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in parameters if p.grad is not None
            ]
            if gradients:
                torch._foreach_mul_(gradients, correction)

    def _admit(self, totals: Totals, gradients: list[torch.Tensor]) -> bool:
        """Whether to update. Every rank holds the same totals and the same flag, so all decide alike."""
        trainer = self.trainer
        if not totals.count:
            return False
        loss_is_finite = totals.loss is None or math.isfinite(totals.loss)
        if loss_is_finite and not self._check.on_host(gradients):
            return True
        if totals.loss is None:
            loss_is_finite = self.accumulate.loss_is_finite()
        if loss_is_finite and trainer.scaler is not None and trainer.scaler.get_scale() > _LEAST_SCALE:
            return False  # An ordinary fp16 overflow.
        what, step = "gradient" if loss_is_finite else "loss", trainer.global_step + 1
        if not self._skips_faults:
            self._buffers.restore()
            raise fault(step, what, trainer.sample_ids)
        if self.skipped < 10 and trainer.is_main:
            logger.warning(f"The {what} is not finite at step {step}, which is skipped. {SKIPPED_TAG} counts these.")
        trainer.mean_share = 0
        return False

    def _admit_on_device(self, totals: Totals, gradients: list[torch.Tensor]) -> bool:
        trainer = self.trainer
        on_device = isinstance(totals.count, torch.Tensor)
        if not on_device and not totals.count:
            return False
        bad = torch.maximum(self._check.on_device(gradients), (~totals.loss.isfinite()).float())
        empty = (totals.count == 0).float() if on_device else None
        if empty is not None:  # A mean over nothing has NaN for a gradient, which is no fault.
            bad = bad * (1 - empty)
        blocked = self._flag.guard(bad, empty, trainer.global_step + 1, trainer.sample_ids)
        vars(trainer.optimizer).update(grad_scale=None, found_inf=blocked)
        return True

    def _update(self, parameters: list[torch.Tensor]) -> None:
        trainer = self.trainer
        if self._clip is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self._clip)
        shortcuts.step(trainer.optimizer)
        # A stream may outlast the length that it stated, and `OneCycleLR` refuses to step beyond its end.
        if trainer.total_steps is None or trainer.global_step < trainer.total_steps:
            trainer.scheduler.step()
        self._is_warm = True

    def _skip(self) -> None:
        self._buffers.restore()
        self.skipped += 1
        self.trainer.step_skipped = True
        self.trainer.log({SKIPPED_TAG: self.skipped})

    def check(self) -> None:
        """Learn what the device has blocked. All ranks call this together."""
        self.skipped += self._flag.check()

    def state_dict(self) -> dict[str, Any]:
        weighting = {"reference": self.accumulate.reference, "counts_samples": self.accumulate.counts_samples}
        return {"skipped": self.skipped, "is_warm": self._is_warm, **weighting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self._is_warm = state["skipped"], state["is_warm"]
        self.accumulate.reference, self.accumulate.counts_samples = state["reference"], state["counts_samples"]
