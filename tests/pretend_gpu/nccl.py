"""Ranks for the pretend GPU: gloo stands in for NCCL, and refuses host tensors as NCCL would."""

import ctypes
import functools

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.pretend_gpu import cuda

_COLLECTIVES = (
    "allreduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "_reduce_scatter_base_",
    "scatter_",
    "barrier",
    "allreduce_coalesced_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)
_resize = torch.UntypedStorage.resize_
_init_process_group = dist.init_process_group
_new_group = dist.new_group
_host_groups = []


def _label(function, owner, is_cuda):
    function(ctypes.c_void_p(owner._cdata), is_cuda)


def _on_host(operator, *args, **options):
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    assert all(tensor.is_cuda for tensor in tensors), f"{operator} mixes devices"
    for tensor in tensors:
        _label(cuda.library.pretend_label, tensor, False)
    try:
        result = operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **options)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    finally:
        for tensor in tensors:
            _label(cuda.library.pretend_label, tensor, True)
    return result


def _resized(storage, size):
    is_cuda = storage.device.type == "cuda"
    _label(cuda.library.pretend_label_storage, storage, False)
    _resize(storage, size)
    _label(cuda.library.pretend_label_storage, storage, is_cuda)
    return storage


def _noted_group(*args, **options):
    group = _new_group(*args, **options)
    if options.get("backend") == "gloo":
        _host_groups.append(group)
    return group


def _refusing_host_tensors(function):
    def checked(*args, **options):
        leaves = tree_leaves((args, options))
        if not any(leaf is group for leaf in leaves for group in _host_groups):
            assert not any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in leaves), "NCCL got a host tensor"
        return function(*args, **options)

    return checked


_kernels = torch.library.Library("c10d", "IMPL", "CUDA")
for _name in _COLLECTIVES:
    _kernels.impl(_name, functools.partial(_on_host, getattr(torch.ops.c10d, _name).default), allow_override=True)
for _name in ("all_reduce", "broadcast", "all_gather", "_broadcast_coalesced"):
    setattr(dist, _name, _refusing_host_tensors(getattr(dist, _name)))
torch.UntypedStorage.resize_ = _resized
dist.new_group = _noted_group
dist.init_process_group = lambda backend, **options: _init_process_group("gloo", **options)
dist.Logger.set_runtime_stats_and_log = cuda.nothing  # It times with CUDA events.
