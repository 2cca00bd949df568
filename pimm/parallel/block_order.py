"""Makes sure that all ranks gather FSDP2's blocks in the same order, without an exchange for each block.

Ranks that differ would get wrong numbers or hang. In a job's first pass they compare each block. From then on each
rank only checks that it follows that order. A model whose order changes on all ranks alike goes back to comparing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from pimm.utils import comm

#: Stands for the end of the model's forward or backward.
END = -1
# How long a rank that leaves the usual order waits for the others to leave it too.
_PATIENCE_SECONDS = 30


class BlockOrder:
    """`names` are those of the blocks, by number. All ranks construct it together."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._token = comm.shared_random_seed()
        self._usual: list[int] | None = None
        self._is_dynamic = False
        # The blocks of the training pass under way. None outside one, as in validation.
        self._current: list[int] | None = None

    def forget(self) -> None:
        """Learn the order anew, as after freezing or thawing. All ranks call this together."""
        self._usual = None

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        """Goes around one forward and backward."""
        self._current = []
        try:
            yield
            self.check(END)
            self._usual = self._current
        finally:
            self._current = None

    def check(self, block: int) -> None:
        """Stop unless all ranks are about to gather this block."""
        if self._current is None:
            return self._compare(block)
        place = len(self._current)
        self._current.append(block)
        if self._usual is None or self._is_dynamic:
            return self._compare(block)
        usual = self._usual[place]
        if block != usual:
            if not comm.all_arrive(f"block order {self._token} {place}", _PATIENCE_SECONDS):
                raise self._mismatch(block, usual)
            self._is_dynamic = True
            self._compare(block)

    def _compare(self, block: int) -> None:
        highest, negated_lowest = comm.all_reduce(torch.tensor([block, -block]), "max").tolist()
        if highest != -negated_lowest:
            raise self._mismatch(highest, -negated_lowest)

    def _mismatch(self, *blocks: int) -> RuntimeError:
        name = self._names[min(block for block in blocks if block != END)]
        return RuntimeError(
            f"The block {name} is not called, or is left unused, on some ranks, and FSDP2 needs all ranks to "
            "gather it together. Set parallel.wrap to the classes of blocks that every batch passes through, or "
            "use DDP with find_unused_parameters=True."
        )
