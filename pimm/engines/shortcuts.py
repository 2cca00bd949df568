"""`loss.backward()` and `optimizer.step()`, less the parts of torch's Python wrappers that have nothing to do.

For a small model those cost as much as pimm's own bookkeeping. The shortcuts lean on torch's internals, so they are
taken only on the release that they were checked against, and never past a profiler, a hook or a tensor subclass.
"""

import importlib
from typing import Any

import torch

_IS_CHECKED = torch.__version__.startswith("2.13.")
_graph: Any = torch.autograd.graph
_optimizers: Any = importlib.import_module("torch.optim.optimizer")
_has_torch_function = torch.overrides.has_torch_function_unary
_is_profiling = torch.autograd._profiler_enabled


def backward(loss: torch.Tensor) -> None:
    """For a loss of one element."""
    if _IS_CHECKED and loss.requires_grad and not (_has_torch_function(loss) or loss.is_complex()):
        ones = (torch.ones_like(loss),)
        _graph._engine_run_backward((loss,), ones, False, False, (), allow_unreachable=True, accumulate_grad=True)
    else:
        loss.backward()


def _is_scheduler_s_wrapper(method: Any, labelled: Any) -> bool:
    return getattr(method, "__wrapped__", None) is labelled and hasattr(method, "_wrapped_by_lr_sched")


def step(optimizer: Any) -> None:
    """Leaves out the label that torch makes for the profiler even when none is running."""
    method = optimizer.step
    if (
        _IS_CHECKED
        and getattr(method, "hooked", False)
        and (labelled := type(optimizer).step).__code__.co_filename == _optimizers.__file__
        and ("step" not in optimizer.__dict__ or _is_scheduler_s_wrapper(method, labelled))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or _is_profiling())
        and not (_optimizers._global_optimizer_pre_hooks or _optimizers._global_optimizer_post_hooks)
    ):
        optimizer._opt_called = True  # What a scheduler's wrapper would note.
        labelled.__wrapped__(optimizer)
    else:
        method()
