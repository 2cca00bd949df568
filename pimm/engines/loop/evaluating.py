"""Lends the model out for validation, with live or averaged weights, and takes it back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from pimm.engines.hooks.default import HookBase
from pimm.engines.step.buffers import BufferBackup
from pimm.parallel import Parallel
from pimm.utils.errors import ConfigError
from pimm.utils.modes import set_training_modes, training_modes


@runtime_checkable
class Averaging(Protocol):
    """A hook that keeps averaged weights, as `ModelEMA` does."""

    def ema_scope(self) -> AbstractContextManager[Any]:
        """Within the block the model holds the average."""


@runtime_checkable
class Validating(Protocol):
    """A hook that can score the held-out data when asked to."""

    def validate(self) -> dict[str, float]: ...


@runtime_checkable
class ChoosingWeights(Protocol):
    """A hook that runs the model with the averaged weights or the live ones. None means the average if there is one."""

    is_ema: bool | None


def find_average(hooks: Sequence[HookBase]) -> Averaging | None:
    return next((hook for hook in hooks if isinstance(hook, Averaging)), None)


def wants_average(hooks: Sequence[HookBase], is_ema: bool | None) -> bool:
    """Resolves a hook's `is_ema`."""
    has_average = find_average(hooks) is not None
    if is_ema and not has_average:
        raise ConfigError("is_ema=True, but no hook keeps an average. Add dict(type='ModelEMA') to hooks.")
    return has_average if is_ema is None else is_ema


def result_is_averaged(hooks: Sequence[HookBase]) -> bool:
    """Whether a run's result is its average: whether that is what selects the best, or else is validated or drawn."""
    for hook in sorted(hooks, key=lambda hook: (hook.select_best is not True, not hook.evaluates)):
        if isinstance(hook, ChoosingWeights):
            return find_average(hooks) is not None and hook.is_ema is not False
        if hook.select_best is True:
            return False
    return False


def run_evaluators(hooks: Sequence[HookBase]) -> dict[str, float]:
    """The metrics of each evaluator that is not turned off by `every_n=0`."""
    metrics: dict[str, float] = {}
    for hook in hooks:
        if hook.evaluates and getattr(hook, "every_n", None) != 0 and isinstance(hook, Validating):
            metrics |= hook.validate()
    return metrics


@contextmanager
def in_eval_mode(parallel: Parallel, average: Averaging | None, amp: bool | None) -> Iterator[nn.Module]:
    """The module in eval mode, without gradients, and with the `average` if given. All ranks enter together."""
    module = parallel.module
    with ExitStack() as stack:
        stack.callback(set_training_modes, module, training_modes(module))
        if average is not None:
            stack.enter_context(average.ema_scope())
        stack.callback(parallel.reshard)
        parallel.broadcast_buffers()
        buffers = BufferBackup(module)  # Some models change theirs even in eval mode.
        buffers.save()
        stack.callback(buffers.restore)
        stack.enter_context(torch.no_grad())
        stack.enter_context(parallel.autocast(amp))
        module.eval()
        yield module
