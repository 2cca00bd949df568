"""Checks that the ranks that split each layer, or each sample's tokens, have the same batch."""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pimm.parallel.dtensors import first_difference
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.nested import map_leaves

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BATCHES_COMPARED = 4


class SameBatchCheck:
    """For the ranks of `mesh`, which the config's `parallel.<key>` has joined.

    The ids are always compared, since a read may fail on one rank alone. The tensors are, in the first batches.
    """

    def __init__(self, mesh: "DeviceMesh", key: str) -> None:
        self.mesh = mesh
        self.key = key
        self._batches_to_compare = _BATCHES_COMPARED

    def __call__(self, batch: object, ids: Sequence[object]) -> None:
        checksum = zlib.crc32(ascii(list(ids)).encode())
        if self.mesh.get_local_rank() == 0:
            checksum *= 1 - self.mesh.size()  # So that equal checksums cancel.
        if comm.all_reduce(torch.tensor(checksum)):
            self._refuse("samples. If a read failed on one of them, resume")
        if self._batches_to_compare:
            self._batches_to_compare -= 1
            if first_difference(_dense_tensors(batch), self.mesh):
                self._refuse("batches")

    def _refuse(self, what: str) -> None:
        raise ConfigError(
            f"parallel.{self.key}={self.mesh.size()}: the ranks that share a batch got different {what}. A stream or a "
            "loader of your own must take its share by pimm.parallel.DataRanks.of(cfg), and not by the global rank."
        )


def _dense_tensors(batch: object) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def collect(leaf: object) -> None:
        if isinstance(leaf, Tensor):
            tensors[f"#{len(tensors)}"] = leaf.to_dense().clone(memory_format=torch.contiguous_format)

    map_leaves(batch, collect)
    return tensors
