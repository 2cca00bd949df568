"""The one exchange that a step makes beside its gradients: a sum over the ranks of a short vector.

The vector holds the loss, its count, and what only the host knows: a signal, a lack of memory, and under FSDP2 the
parameters that were used. Where the loss stays on a GPU, it travels apart, so that the host never waits for the device.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pimm.engines.step.numbers import Number
from pimm.parallel import DataRanks
from pimm.utils import comm


class Sums(NamedTuple):
    """One rank's part of the vector, or the sum of all."""

    #: Of loss * count, and of the counts.
    loss: Number
    items: Number
    signalled: float
    out_of_memory: float
    usage: np.ndarray


class Exchange:
    """An exchange under way. All ranks begin one together. With `keeps_tensors`, the loss and count stay tensors."""

    def __init__(self, part: Sums, ranks: DataRanks, device: torch.device, keeps_tensors: bool) -> None:
        self._keeps_tensors = keeps_tensors
        self._values = np.concatenate([[0, 0, part.signalled, part.out_of_memory], part.usage])
        self._on_host = torch.from_numpy(self._values)
        self._totals = self._on_host[:2]
        self._pending = []
        if keeps_tensors and device.type != "cpu":
            self._totals = ranks.counted_once(_stacked(part, device))
            self._pending.append(dist.all_reduce(self._totals, async_op=True))
        elif keeps_tensors:
            ranks.counted_once(self._totals.copy_(_stacked(part, device)))
        elif ranks.is_first_copy:
            self._values[:2] = part.loss, part.items
        self._pending.append(dist.all_reduce(self._on_host, group=comm.host_group(), async_op=True))

    def result(self) -> Sums:
        for work in self._pending:
            work.wait()  # On a GPU this makes the stream wait, and not the host.
        loss, count, signalled, out_of_memory = self._values[:4].tolist()
        if self._keeps_tensors:
            loss, count = self._totals.float().unbind()
        return Sums(loss, count, signalled, out_of_memory, self._values[4:])


def _stacked(part: Sums, device: torch.device) -> Tensor:
    """The loss and the count in float64. Filling a number in on the device needs no copy, which would block."""

    def on_device(number: Number) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(device, torch.float64)
        return torch.full((), number, dtype=torch.float64, device=device)

    return torch.stack([on_device(part.loss), on_device(part.items)])
