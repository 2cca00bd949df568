"""DDP: every rank holds the whole model, and the ranks average their gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pimm.utils import comm, torch_compat
from pimm.utils.errors import some


def replicate(model: nn.Module, find_unused_parameters: bool) -> DistributedDataParallel:
    # Without device_ids, DDP hands the batch to the model as it is.
    return DistributedDataParallel(model, find_unused_parameters=find_unused_parameters, gradient_as_bucket_view=True)


class Replicas:
    """Keeps a DDP wrapper right while parameters are frozen and thawed, and names those that a rank leaves unused.

    On three or more ranks, the grouping of DDP's buckets decides the order of each sum. DDP regroups them after a
    process's first step, so a resumed run would differ in its last bits. `is_exact` prevents that.
    """

    def __init__(self, ddp: DistributedDataParallel, is_exact: bool) -> None:
        self.ddp = ddp
        self._fixes_buckets = is_exact and comm.get_world_size() > 2
        ignored = ddp.parameters_to_ignore
        self.parameters = {name: weight for name, weight in ddp.module.named_parameters() if name not in ignored}
        self._exchanged: dict[str, nn.Parameter] = {}
        self._watched: set[str] = set()
        self._reached: list[nn.Parameter] = []
        self._adopt(self._trainable())

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}

    def _adopt(self, trainable: dict[str, nn.Parameter]) -> None:
        self._exchanged = trainable
        for name in trainable.keys() - self._watched:
            trainable[name].register_post_accumulate_grad_hook(self._reached.append)
        self._watched |= trainable.keys()
        if self._fixes_buckets:
            torch_compat.fix_buckets(self.ddp)

    def begin_step(self) -> None:
        """DDP exchanges the gradients of what trained when it was built. Build it again if that has changed."""
        self._reached.clear()
        if (trainable := self._trainable()) and trainable.keys() != self._exchanged.keys():
            torch_compat.rebuild_reducer(self.ddp)
            self._adopt(trainable)

    def gradient_sync(self, on: bool) -> AbstractContextManager[None]:
        return self._checked() if on else self.ddp.no_sync()

    @contextmanager
    def _checked(self) -> Iterator[None]:
        """The other ranks wait for an unused parameter's gradient. Any further exchange would be taken for it."""
        self._reached.clear()
        yield
        if len(self._reached) < len(self._exchanged) and not (self.ddp.find_unused_parameters or self.ddp.static_graph):
            reached = set(self._reached)
            unused = [name for name, parameter in self._exchanged.items() if parameter not in reached]
            raise RuntimeError(
                f"On rank {comm.get_rank()} the loss does not depend on {some(unused, 8)}, so DDP cannot exchange the "
                "gradients. Set find_unused_parameters=True, or freeze what never trains."
            )

    def abandon_step(self, loss: Tensor | None) -> None:
        """Join the exchange of gradients that the other ranks wait in, although this rank's step has failed.

        `loss` is given if the failure came in the backward pass that exchanges. The gradients are garbage afterwards.
        """
        awaited = list(self._exchanged.values())
        if loss is not None:
            if self.ddp.find_unused_parameters:  # DDP has ticked off the others already.
                awaited = [leaf for leaf in torch_compat.leaves_behind(loss) if isinstance(leaf, nn.Parameter)]
            reached = set(self._reached)
            awaited = [parameter for parameter in awaited if parameter not in reached]
        if not awaited:
            return
        placeholder: Any = sum(parameter.sum() for parameter in awaited)
        if loss is None:
            torch_compat.expect_gradients(self.ddp, placeholder)
        placeholder.backward()

    def recover(self) -> None:
        """Start afresh after a step that some rank abandoned. All ranks call this together."""
        torch_compat.rebuild_reducer(self.ddp)
        self._adopt(self._trainable())

    def usage(self) -> np.ndarray:
        """Nothing, since DDP finds the unused parameters itself."""
        return np.zeros(0)

    def note_usage(self, used_by_any: np.ndarray) -> None:
        pass

    def end_backward(self) -> None:
        """Average the gradients of parameters that the model itself thawed during this step."""
        for name, parameter in self._trainable().items():
            if name not in self._exchanged:
                gradient = parameter.new_zeros(parameter.shape) if parameter.grad is None else parameter.grad
                if comm.any_rank(parameter.grad is not None):
                    parameter.grad = comm.all_reduce(gradient.contiguous()).div_(comm.get_world_size())
