"""Carries samples that hold thousands of tensors from a worker, such as a cloud in many views and fragments."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pimm.utils.nested import map_leaves


class WholeSamples(list[Any]):
    """A list that leaves a worker as one tensor per dtype, since each shared tensor holds a file open."""

    def __reduce__(self) -> tuple[Any, ...]:
        parts = defaultdict(list)

        def hollow(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.layout is not torch.strided:
                return value
            parts[value.dtype].append(value.reshape(-1))
            return value.to("meta")

        samples = map_leaves(list(self), hollow)
        return _refill, (samples, {dtype: torch.cat(tensors) for dtype, tensors in parts.items()})


def _refill(samples: list[Any], joined: dict[torch.dtype, Tensor]) -> list[Any]:
    def fill(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_meta:
            return value
        head, joined[value.dtype] = joined[value.dtype].tensor_split([value.numel()])
        return head.view(value.shape)

    return map_leaves(samples, fill)
