"""Lays the ranks out as copies of the model, shards of each copy, and parts of each layer."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from pimm.utils import comm, torch_compat
from pimm.utils.errors import ConfigError


class MeshShape(NamedTuple):
    """Neighbouring ranks differ in `tensor`, whose exchanges are the most frequent."""

    replicate: int
    shard: int
    tensor: int

    @classmethod
    def of(cls, parallel: Mapping[str, Any]) -> "MeshShape":
        """For the config's `parallel`, on this job's ranks. One rank holds the whole model, whatever that says."""
        ranks = comm.get_world_size()
        if ranks == 1:
            return cls(1, 1, 1)
        is_fsdp = parallel.get("strategy") == "fsdp2"
        given = {key: parallel.get(key, 1) for key in (("replicate", "tensor") if is_fsdp else ("tensor",))}
        rest, spare = divmod(ranks, needed := math.prod(given.values()))
        if spare:
            keys = " times ".join(f"parallel.{key}={size}" for key, size in given.items() if size > 1)
            raise ConfigError(f"{keys} needs a multiple of {needed} ranks, and this job has {ranks}.")
        return cls(given["replicate"], rest, given["tensor"]) if is_fsdp else cls(rest, 1, given["tensor"])

    def build(self, device_type: str, timeout: timedelta) -> Any:
        """The `DeviceMesh`. It has the dimension "shard", and those of the others that are above 1."""
        from torch.distributed.device_mesh import init_device_mesh

        sizes = {name: size for name, size in self._asdict().items() if size > 1 or name == "shard"}
        mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():  # A new group has torch's default, and not the job's.
            torch_compat.set_timeout(timeout, group)
        return mesh


def data_mesh(mesh: Any) -> Any:
    """The part of `mesh` over which FSDP2 works."""
    return mesh[tuple(name for name in mesh.mesh_dim_names if name != "tensor")]
