"""Keeps a NaN or an infinity away from the weights."""

from collections.abc import Sequence
from typing import Any

import torch

from pimm.utils import comm
from pimm.utils.errors import NonFiniteError

_ONE = torch.ones((), dtype=torch.float32)


def local_parts(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor's dense values on this rank."""
    return [t.to_local() if hasattr(t, "to_local") else t._values() if t.is_sparse else t for t in tensors]


class GradientCheck:
    """Whether any value on any rank is not finite."""

    def __init__(self, device: torch.device, is_sharded: bool) -> None:
        self.device, self.is_sharded = device, is_sharded
        self._is_plain = device.type == "cpu" and not is_sharded
        self._found = torch.zeros((), dtype=torch.float32)
        self._found_on_host = self._found.numpy()

    def on_device(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """A float32 scalar: 1 or 0."""
        if parts := [part for part in local_parts(gradients) if part.numel()]:
            flag = (~torch.stack(torch._foreach_norm(parts, torch.inf)).isfinite()).any().float()
        else:
            flag = torch.zeros((), device=self.device)
        return comm.all_reduce(flag, "max") if self.is_sharded else flag

    def on_host(self, gradients: list[torch.Tensor]) -> bool:
        if self._is_plain:
            try:  # One pass, and one call for all the tensors. It takes dense real ones only.
                torch._amp_foreach_non_finite_check_and_unscale_(gradients, self._found, _ONE)
            except RuntimeError:
                self._is_plain = False
            else:
                if not self._found_on_host:
                    return False
                self._found.zero_()
                return True
        return bool(self.on_device(gradients))


def fault(step: int, what: str, ids: Sequence[Any]) -> NonFiniteError:
    """The error for a bad step. All ranks call this together."""
    everyone = [sample for own in comm.all_gather(list(ids)) for sample in own]
    shown = ", ".join(map(str, everyone[:256])) + (f" and {len(everyone) - 256} more" if len(everyone) > 256 else "")
    return NonFiniteError(
        f"The {what} is not finite at step {step}, and the weights were left as they were. "
        + (f"The step's samples: {shown}. " if everyone else "")
        + "To skip such steps, set on_nonfinite=skip."
    )


class StickyFlag:
    """Blocks a bad update, and all later ones, on the device. The host learns of it at the next `check`."""

    def __init__(self, device: torch.device) -> None:
        self._state = torch.zeros(3, device=device)  # Stuck; good steps since the last check; empty ones among them.
        self._steps: list[tuple[int, Sequence[Any]]] = []

    def guard(self, bad: torch.Tensor, empty: torch.Tensor | None, step: int, ids: Sequence[Any]) -> torch.Tensor:
        """The `found_inf` for a fused optimizer. An `empty` step is blocked too, but does not stick."""
        self._steps.append((step, ids))
        stuck, good, skipped = self._state.unbind()
        stuck.clamp_(min=bad)
        good.add_(1 - stuck)
        if empty is None:
            return stuck.clone()
        skipped.add_(empty)
        return torch.maximum(stuck, empty)

    def check(self) -> int:
        """Raise for the first bad step since the last call. Returns the number of empty steps."""
        if not self._steps:
            return 0
        stuck, good, skipped = self._state.tolist()
        if stuck:
            step, ids = self._steps[int(good)]
            raise fault(step, "loss or the gradient", ids)
        self._state.zero_()
        self._steps.clear()
        return int(skipped)
