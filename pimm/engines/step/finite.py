"""Keeps a NaN or an infinity away from the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pimm.parallel import DataRanks
from pimm.parallel.dtensors import layout_of, whole
from pimm.utils.errors import NonFiniteError, some
from pimm.utils.torch_compat import foreach_norm


def gradient_norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    """The L2 norm of them all, which is not finite if any value is not. With shards, all ranks call this together."""
    groups: dict[Any, list[Tensor]] = {}
    for gradient in gradients:
        dense = gradient.coalesce().values() if gradient.is_sparse else gradient
        groups.setdefault((gradient.dtype, layout_of(gradient)), []).append(dense)
    norms: list[Tensor] = []
    for (_, layout), group in groups.items():
        if layout is None:
            norms += foreach_norm(group)
        else:
            norms.append(whole(torch.linalg.vector_norm(torch.stack(foreach_norm(group)))))
    if not norms:
        return torch.zeros((), device=device)
    return torch.linalg.vector_norm(torch.stack(norms))


def fault(step: int, what: str, ids: Sequence[Any], ranks: DataRanks) -> NonFiniteError:
    """The error for a bad step. All ranks call this together."""
    everyone = [str(sample) for share in ranks.all_gather(list(ids)) for sample in share]
    return NonFiniteError(
        f"The {what} is not finite at step {step}, and the weights were left as they were. "
        + (f"The step's samples: {some(everyone, 256)}. " if everyone else "")
        + f"`pimm inspect RUN --step {step}` shows them. To skip such steps, set on_nonfinite=skip."
    )


class StickyFlag:
    """Blocks a bad update, and all later ones, on the device. The host learns of it at the next `check`."""

    def __init__(self, device: torch.device, ranks: DataRanks) -> None:
        self._state = torch.zeros(3, device=device)  # Stuck; good steps since the last check; empty ones among them.
        self._steps: list[tuple[int, Sequence[Any]]] = []
        self._ranks = ranks

    def guard(self, bad: Tensor, empty: Tensor | None, step: int, ids: Sequence[Any]) -> Tensor:
        """1 if the update must not happen, else 0. An `empty` step is blocked too, but does not stick."""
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
            raise fault(step, "loss or the gradient", ids, self._ranks)
        self._state.zero_()
        self._steps.clear()
        return int(skipped)
