"""Moves batches to the device, recursively and with their dtypes."""

from collections.abc import Callable
from typing import Any

import torch

from pimm.datasets.nested import map_leaves


def _can_move(value: Any) -> bool:
    return callable(getattr(value, "to", None))


def _map(batch: Any, move: Callable[[Any], Any]) -> Any:
    return map_leaves(batch, lambda leaf: move(leaf) if _can_move(leaf) else leaf, _can_move)


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` on `device`. Copies to a GPU do not block."""
    if device.type == "cpu":
        return batch
    return _map(batch, lambda value: value.to(device, non_blocking=device.type == "cuda"))


class Uploader:
    """Copies on a CUDA stream of its own. The host runs ahead of the GPU, so copy and compute overlap."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_cpu = device.type == "cpu"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Any) -> Any:
        if self._stream is None:
            return batch if self._is_cpu else to_device(batch, self.device)
        compute = torch.cuda.current_stream(self.device)

        def move(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout is not torch.strided:
                return value.to(self.device, non_blocking=True)
            pinned = value if value.is_pinned() else value.contiguous().pin_memory()
            with torch.cuda.stream(self._stream):
                moved = pinned.to(self.device, non_blocking=True)
            moved.record_stream(compute)
            return moved

        moved = _map(batch, move)
        compute.wait_stream(self._stream)
        return moved
