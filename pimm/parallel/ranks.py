"""The ranks among which a batch is split."""

from dataclasses import dataclass
from typing import Any

import torch

from pimm.config import Config
from pimm.parallel.mesh import MeshShape
from pimm.utils import comm


@dataclass(frozen=True)
class DataRanks:
    """This process takes share `rank` of `size`. Runs of `copies` neighbouring processes take the same share.

    Whatever slices, seeds, counts or averages goes by these numbers, and not by the global rank. All processes must
    call the exchanges together.
    """

    rank: int = 0
    size: int = 1
    copies: int = 1

    @classmethod
    def current(cls, copies: int = 1) -> "DataRanks":
        """Those of this process."""
        return cls(comm.get_rank() // copies, comm.get_world_size() // copies, copies)

    @classmethod
    def of(cls, cfg: Config) -> "DataRanks":
        """Those of this process in a run of `cfg`. The ranks of `parallel.tensor` or `.context` share one."""
        return cls.current(MeshShape.of(cfg.parallel).ranks_per_batch)

    @property
    def is_first_copy(self) -> bool:
        return comm.get_rank() % self.copies == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace `tensor` by its sum over the shares, and return it."""
        return comm.all_reduce(self.counted_once(tensor))

    def counted_once(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, zeroed on all but the first process of a share, so that a sum over all counts each share once."""
        return tensor if self.is_first_copy else tensor.zero_()

    def fewest(self, number: int) -> int:
        return int(comm.all_reduce(torch.tensor(number), "min"))

    def all_gather(self, data: Any) -> list[Any]:
        """Each share's picklable `data`, in order."""
        return comm.all_gather(data)[:: self.copies]

    def gather(self, data: Any) -> list[Any]:
        """Like `all_gather` on rank 0, and an empty list elsewhere."""
        return comm.gather(data)[:: self.copies]
