"""Lays the ranks out as copies of the model, shards of each copy, and parts of each layer or of each sample."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from pimm.utils import comm, torch_compat
from pimm.utils.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class MeshShape(NamedTuple):
    """The sizes of the mesh. Neighbouring ranks differ in `tensor` or `context`, whose exchanges are the most frequent.

    `context` is no dimension of the weights' mesh: ranks that split tokens hold copies or shards like any others.
    """

    replicate: int
    shard: int
    tensor: int
    context: int = 1

    @classmethod
    def of(cls, parallel: Mapping[str, Any]) -> "MeshShape":
        """For the config's `parallel`, on this job's ranks. One rank holds the whole model, whatever that says."""
        ranks = comm.get_world_size()
        if ranks == 1:
            return cls(1, 1, 1)
        is_fsdp = parallel.get("strategy") == "fsdp2"
        replicate = parallel.get("replicate", 1) if is_fsdp else 1
        tensor = parallel.get("tensor", 1)
        context = parallel.get("context", 1)
        if tensor > 1 and context > 1:
            raise ConfigError(f"parallel.tensor={tensor} and parallel.context={context} do not combine. Remove one.")
        _check_divides(ranks, replicate=replicate, tensor=tensor)
        _check_divides(ranks, context=context)
        rest = ranks // (replicate * tensor)
        return cls(replicate, rest, tensor, context) if is_fsdp else cls(rest, 1, tensor, context)

    @property
    def ranks_per_batch(self) -> int:
        """How many neighbouring ranks take the same share of a batch."""
        return self.tensor * self.context

    def build(self, device_type: str, timeout: timedelta) -> "DeviceMesh":
        """The mesh of the weights. It has the dimension "shard", and those of the others that are above 1."""
        sizes = {"replicate": self.replicate, "shard": self.shard, "tensor": self.tensor}
        kept = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        return _device_mesh(device_type, kept, timeout)

    def build_context(self, device_type: str, timeout: timedelta) -> "DeviceMesh":
        """The ranks that split this rank's tokens with it."""
        sizes = {"data": comm.get_world_size() // self.context, "context": self.context}
        return _device_mesh(device_type, sizes, timeout)["context"]


def data_mesh(mesh: "DeviceMesh") -> "DeviceMesh":
    """The part of `mesh` over which FSDP2 works."""
    return mesh[tuple(name for name in mesh.mesh_dim_names or () if name != "tensor")]


def _check_divides(ranks: int, **sizes: int) -> None:
    needed = math.prod(sizes.values())
    if ranks % needed:
        keys = " times ".join(f"parallel.{key}={size}" for key, size in sizes.items() if size > 1)
        raise ConfigError(f"{keys} needs a multiple of {needed} ranks, and this job has {ranks}.")


def _device_mesh(device_type: str, sizes: Mapping[str, int], timeout: timedelta) -> "DeviceMesh":
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():  # A new group has torch's default timeout, and not the job's.
        torch_compat.set_timeout(timeout, group)
    return mesh
