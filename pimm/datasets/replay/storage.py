"""What cached batches weigh, and how one gets storage of its own when it is served."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from pimm.utils.nested import map_leaves


def bytes_of(batches: list[Any]) -> int:
    """The memory that tensors, arrays and strings keep alive, with shared storage counted once."""
    sizes: dict[Any, int] = {}

    def note(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
            storage = leaf.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
        elif isinstance(leaf, np.ndarray):
            owner = leaf.base if isinstance(leaf.base, np.ndarray) else leaf
            sizes[id(owner)] = owner.nbytes
        elif isinstance(leaf, str | bytes) and len(leaf) > 64:  # Whether short ones are shared is Python's whim.
            sizes[id(leaf)] = len(leaf)
        return leaf

    map_leaves(batches, note)
    return sum(sizes.values())


def _private(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf if leaf is None or type(leaf) in (str, int, float, bool) else deepcopy(leaf)


def private_copy(batch: Any) -> Any:
    """`batch`, such that changing it in place changes nothing else."""
    return map_leaves(batch, _private)
