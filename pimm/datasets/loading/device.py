"""Moves batches to the device, recursively and with their dtypes and layouts."""

from typing import Any

import torch

from pimm.datasets.loading.shared_batches import pin
from pimm.utils.nested import map_leaves


def _can_move(value: Any) -> bool:
    return callable(getattr(value, "to", None))


def to_device(batch: Any, device: torch.device) -> Any:
    """`batch` on `device`, or itself if it is there already. Copies of tensors to a GPU do not block."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value.device == device else value.to(device, non_blocking=device.type == "cuda")
        moved = value.to(device) if _can_move(value) else None
        return value if moved is None else moved  # Some objects move in place.

    return map_leaves(batch, move, _can_move, share=True)


class Uploader:
    """Copies on a CUDA stream of its own. The host runs ahead of the GPU, so copy and compute overlap."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Any) -> Any:
        if self._stream is not None:
            batch = map_leaves(batch, self._copy, _can_move, share=True)
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
        return to_device(batch, self.device)

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout is not torch.strided:
            return value
        with torch.cuda.stream(self._stream):
            moved = pin(value).to(self.device, non_blocking=True)  # What comes from a worker is pinned already.
        moved.record_stream(torch.cuda.current_stream(self.device))
        return moved
