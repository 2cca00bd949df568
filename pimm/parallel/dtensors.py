"""Treats whole tensors and sharded ones (DTensors) alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pimm.utils import comm, torch_compat


def is_sharded_tensor(value: Any) -> bool:
    """Whether `value` is a DTensor, without importing the module that defines it."""
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "to_local")


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if is_sharded_tensor(tensor) else tensor


def whole(value: Any) -> Any:
    """All ranks' parts, joined. For a sharded tensor, all ranks call this together."""
    return value.full_tensor() if is_sharded_tensor(value) else value


def layout_of(tensor: Any) -> Any:
    """The mesh and the placements, or None for a whole tensor. One operation takes tensors of one layout."""
    return (tensor.device_mesh, tensor.placements) if is_sharded_tensor(tensor) else None


def is_split_along(tensor: Any, dimension: str) -> bool:
    """Whether the ranks along this dimension of the mesh hold different parts of `tensor`."""
    names = getattr(getattr(tensor, "device_mesh", None), "mesh_dim_names", None) or ()
    return dimension in names and not tensor.placements[names.index(dimension)].is_replicate()


def whole_norms(tensors: Sequence[Tensor], order: float) -> Tensor:
    """The norm of each, in float32, with one exchange for each layout. All ranks call this together."""
    groups: dict[Any, list[int]] = {}
    for place, tensor in enumerate(tensors):
        groups.setdefault(layout_of(tensor), []).append(place)
    norms: dict[int, Tensor] = {}
    for places in groups.values():
        parts = torch.stack(torch_compat.foreach_norm([tensors[place] for place in places], order))
        norms.update(zip(places, whole(parts).float(), strict=True))
    return torch.stack([norms[place] for place in range(len(tensors))])


def _cut_like(saved: Any, live: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    mesh = live.device_mesh
    if saved.shape != live.shape:  # Such as a factored moment. Whole on every rank, it combines with any layout.
        is_elsewhere = is_sharded_tensor(saved) and saved.device_mesh != mesh
        return DTensor.from_local(whole(saved), mesh, [Replicate()] * mesh.ndim) if is_elsewhere else saved
    if layout_of(saved) == layout_of(live):
        return saved
    part = torch_compat.own_part(whole(saved), live).to(live.device, copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(part, mesh, live.placements, shape=live.shape, stride=live.stride())


def shard_like(saved: Any, live: Any) -> Any:
    """`saved`, with each tensor laid out as its counterpart in `live` is. All ranks call this together."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        return _cut_like(saved, live) if is_sharded_tensor(live) else whole(saved)
    if isinstance(saved, dict) and isinstance(live, dict):
        for key in (key for key in live if key in saved):
            saved[key] = shard_like(saved[key], live[key])
    elif isinstance(saved, list) and isinstance(live, list) and len(saved) == len(live):
        return [shard_like(*pair) for pair in zip(saved, live, strict=True)]
    return saved


def first_difference(tensors: Mapping[str, Tensor], mesh: Any = None) -> str | None:
    """The name of the first tensor whose bits differ between the ranks: all, or those of a one-dimensional `mesh`.

    These ranks call this together.
    """
    if not tensors:
        return None
    device = next(iter(tensors.values())).device
    sums = torch.stack([_checksum(tensor).to(device) for tensor in tensors.values()]).cpu()
    both = torch.stack([sums, -sums])
    if mesh is None:
        comm.all_reduce(both, "max")
    else:
        both = both.to(mesh.device_type)
        dist.all_reduce(both, dist.ReduceOp.MAX, group=mesh.get_group())
    highest, negated_lowest = both
    differs = (highest != -negated_lowest).tolist()
    return next((name for name, flag in zip(tensors, differs, strict=True) if flag), None)


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of its bits as integers, which wraps around, and so is the same in any order and on any hardware."""
    word = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    words = local(tensor.detach()).contiguous().reshape(-1).view(word)
    return words.sum(dtype=word).long()
