"""Every call that is private to torch, or that differs between its supported releases."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import DataLoader

from pimm.utils.errors import ConfigError


def has_torch(version: str) -> bool:
    """Whether the installed torch is this release, such as "2.6", or a later one."""
    return [int(part) for part in torch.__version__.split(".")[:2]] >= [int(part) for part in version.split(".")]


def require_torch(version: str, feature: str) -> None:
    """Refuse a feature that the installed torch lacks."""
    if not has_torch(version):
        raise ConfigError(f"{feature} needs torch {version} or later, and this is torch {torch.__version__}.")


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of `arguments` that this release's `function` has."""
    known = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in known}


# Seeing every operation on tensors.

TorchDispatchMode: Any = _python_dispatch.TorchDispatchMode
no_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _python_dispatch._disable_current_modes
tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves


# Process groups.


def set_timeout(timeout: timedelta, group: Any) -> None:
    """How long the exchanges of `group` wait for a rank."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()


# One kernel for many tensors.

foreach_norm: Callable[..., Any] = torch._foreach_norm
foreach_mul_: Callable[..., Any] = torch._foreach_mul_
foreach_lerp_: Callable[..., Any] = torch._foreach_lerp_


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for each pair of dtypes, since older releases go wrong on a list that mixes them."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        group = groups.setdefault((target.dtype, source.dtype), ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


# Attention.


@cache
def varlen_attn() -> Any:
    """torch's flash attention over sequences laid end to end, or None where it lacks a scale and windows."""
    try:
        function = import_module("torch.nn.attention.varlen").varlen_attn
    except ImportError:
        return None
    if len(accepted(function, scale=None, window_size=None)) < 2:
        return None
    return partial(function, **accepted(function, enable_gqa=True))  # torch 2.11 groups queries without being asked.


# Optimizers.


def can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer is fused, and honours `skip_on_device`."""
    return bool(optimizer.defaults.get("fused")) and getattr(optimizer, "_step_supports_amp_scaling", False)


def skip_on_device(optimizer: torch.optim.Optimizer, flag: Tensor) -> None:
    """Make the next `step` do nothing if the float32 scalar `flag` is 1, as `GradScaler` does."""
    vars(optimizer).update(grad_scale=None, found_inf=flag)


def overflow_flags(scaler: Any, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """What `unscale_` has found, and `update` will act on."""
    return list(scaler._found_inf_per_device(optimizer).values())


# Tensors.


def edit_count(tensor: Tensor) -> int:
    """A number that rises whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The parameters and other leaves that the backward of `loss` reaches."""
    nodes: list[Any] = [loss.grad_fn]
    seen = set()
    leaves = []
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves


# Modules.


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """(owner, name, tensor) of each buffer that is part of the state dict."""
    return [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None and name not in owner._non_persistent_buffers_set
    ]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters, in which any tensor may stand in for one."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers."""
    return module._buffers


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """Those of its own buffers that are no part of the state dict."""
    return module._non_persistent_buffers_set


def inside_compile(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped to make this one, if it did."""
    return module._modules.get("_orig_mod")


# Several ranks.


def fsdp() -> ModuleType:
    """The module that holds `fully_shard`."""
    return import_module("torch.distributed.fsdp" if has_torch("2.6") else "torch.distributed._composable.fsdp")


def refresh_gradient_dtypes(unit: Any) -> None:
    """FSDP2 takes them from the parameters that train at its first forward. Make it look again."""
    state = unit._get_fsdp_state()
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        group._init_mp_dtypes()


def broadcast_tensors(tensors: list[Tensor], group: Any = None) -> None:
    """Overwrite them with those of the first rank in `group`, in few messages."""
    dist._broadcast_coalesced(group or dist.group.WORLD, tensors, 2**28, 0)  # type: ignore[arg-type]


def with_local(sharded: Any, local: Tensor) -> Tensor:
    """A DTensor laid out like `sharded`, whose part on this rank is `local`, which may lie on another device."""
    return type(sharded)(local, sharded._spec, requires_grad=False)


def own_part(whole: Tensor, sharded: Any) -> Tensor:
    """A view of what this rank would hold of `whole`, were it laid out like `sharded`."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, starts = compute_local_shape_and_global_offset(whole.shape, sharded.device_mesh, sharded.placements)
    return whole[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]


def load_shards_alone(tensors: dict[str, Any], reader: Any) -> None:
    """Fill `tensors` from a distributed checkpoint without talking to any other rank."""
    from torch.distributed.checkpoint import state_dict_loader as loader

    load = loader.load if accepted(loader.load, no_dist=True) else loader._load_state_dict
    load(tensors, storage_reader=reader, no_dist=True)


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """Make DDP exchange the gradients of the parameters that train now. Its settings and its hook stay."""
    state: Any = ddp.__getstate__()
    hooks = state.get("_comm_hooks", [])
    state["_comm_hooks"] = []
    ddp._remove_autograd_hooks()
    ddp.__setstate__(state)
    for hook, hook_state in hooks:
        ddp.register_comm_hook(hook_state, hook)


def expect_gradients(ddp: DistributedDataParallel, loss: Tensor) -> None:
    """Do what DDP does at the end of a forward pass, so that the backward of `loss` exchanges the gradients."""
    ddp.require_forward_param_sync = True
    ddp.reducer.prepare_for_backward([loss] if ddp.find_unused_parameters else [])


class _FixedBuckets:
    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def fix_buckets(ddp: DistributedDataParallel) -> None:
    """Keep DDP from regrouping its buckets after a process's first step."""
    ddp.reducer = _FixedBuckets(ddp.reducer)  # type: ignore[assignment]


# Loading.


def safe_globals(named: Iterable[tuple[Any, str]]) -> AbstractContextManager[Any]:
    """Let `torch.load(weights_only=True)` call each function or class where a file gives its dotted name."""

    def renamed(target: Any, name: str) -> Any:
        module, _, leaf = name.rpartition(".")
        if (target.__module__, target.__name__) == (module, leaf):
            return target

        def alias(*args: Any) -> Any:
            return target(*args)

        alias.__module__ = module
        alias.__name__ = leaf
        alias.__qualname__ = leaf
        return alias

    return torch.serialization.safe_globals([renamed(*pair) for pair in named])


def declare_worker(number: int, count: int) -> None:
    """Make `torch.utils.data.get_worker_info()` describe this process."""
    from torch.utils.data._utils import worker

    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=number, dataset=None)  # type: ignore[arg-type]


def stop_workers(iterator: Any) -> None:
    """End the workers of an iterator of torch's `DataLoader`. Anything else is left alone."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def forget_workers(loader: Any) -> None:
    """End the persistent workers of a `DataLoader`. They would carry their seeds from one pass into the next."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        stop_workers(loader._iterator)
        loader._iterator = None
