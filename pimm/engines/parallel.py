"""Spreads a model over ranks with DDP or FSDP2, and compiles it."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pimm.utils import comm
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError, suggest

logger = logging.getLogger("pimm")


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module, inside the wrappers of `torch.compile` and DDP."""
    while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
        model = model.get_submodule("module" if isinstance(model, DistributedDataParallel) else "_orig_mod")
    return model


def mesh_of(module: nn.Module) -> Any:
    """The device mesh of a sharded module, else None."""
    return next((p.device_mesh for p in module.parameters() if hasattr(p, "device_mesh")), None)


def wrap(model: nn.Module, cfg: Any, device: torch.device) -> nn.Module:
    """The model to call in a step. One that arrives wrapped is left as it is."""
    if unwrap(model) is not model:
        return model
    if comm.get_world_size() > 1 and mesh_of(model) is None:
        if cfg.sync_bn:
            model = _sync_batch_norm(model, device)
        if cfg.parallel.get("strategy", "ddp") == "fsdp2":
            model = _shard(model, cfg.parallel.get("wrap"), device)
        else:
            model = _replicate(model.to(device), cfg, device)
    elif mesh_of(model) is None:
        model = model.to(device)
    if cfg.compile is False:
        return model
    options = dict(cfg.compile) if isinstance(cfg.compile, Mapping) else {}
    if problems := argument_problems(torch.compile, options, ["model"]):
        raise ConfigError(f"compile: {problems[0]}")
    return torch.compile(model, **options)  # type: ignore[return-value]


def _sync_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "cpu" and any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        raise ConfigError("sync_bn=True needs CUDA: torch has no SyncBatchNorm for CPU ranks. Set sync_bn=False.")
    return nn.SyncBatchNorm.convert_sync_batchnorm(model)


class _FixedBuckets:
    """DDP's reducer, without the regrouping of its buckets after a process's first step.

    On three or more ranks the grouping decides the order of each sum, so a resumed run would differ in its last bits.
    """

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def _replicate(model: nn.Module, cfg: Any, device: torch.device) -> nn.Module:
    ddp = DistributedDataParallel(
        model,
        device_ids=[device.index] if device.type == "cuda" else None,
        find_unused_parameters=cfg.find_unused_parameters,
        gradient_as_bucket_view=True,
    )
    if (device.type == "cpu" or cfg.deterministic) and comm.get_world_size() > 2:
        ddp.reducer = _FixedBuckets(ddp.reducer)  # type: ignore[assignment]
    return ddp


def _shard(model: nn.Module, names: list[str] | None, device: torch.device) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if scalars := [name for name, parameter in model.named_parameters() if parameter.ndim == 0]:
        raise ConfigError(
            f"parallel.strategy='fsdp2' cannot shard the scalar parameter {scalars[0]}. Give it shape (1,)."
        )
    present = {type(module).__name__ for module in model.modules()}
    for name in set(names or ()) - present:
        raise ConfigError(f"parallel.wrap: the model has no module of class {name!r}.{suggest(name, present)}")
    blocks = [m for m in model.modules() if type(m).__name__ in names] if names is not None else list(_blocks(model))
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    own = [block for block in blocks if block is not model and all(uses[id(p)] == 1 for p in block.parameters())]
    mesh = init_device_mesh(device.type, (comm.get_world_size(),))
    for block in [*reversed(own), model]:  # A block with tied weights stays with the root.
        fully_shard(block, mesh=mesh)
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The composite members of the outermost `ModuleList`s, which is where models keep their repeated layers."""
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList) and is_callable and any(True for _ in child.children()):
            yield child
        else:
            yield from _blocks(child)


def reshard(module: nn.Module) -> None:
    """Drop the gathered parameters that FSDP2 keeps after a forward with no backward."""
    for part in module.modules():
        if hasattr(part, "set_requires_gradient_sync"):
            part.reshard()  # type: ignore[operator]


def broadcast_buffers(module: nn.Module) -> None:
    """Give every rank the buffers of rank 0, which are those that a checkpoint holds."""
    buffers = [buffer for _, _, buffer in saved_buffers(module)]
    if buffers and comm.get_world_size() > 1:
        dist._broadcast_coalesced(dist.group.WORLD, buffers, 2**28, 0)  # type: ignore[arg-type]


def saved_buffers(module: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """(owner, name, tensor) of each buffer that is part of the state dict."""
    return [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None and name not in owner._non_persistent_buffers_set
    ]
