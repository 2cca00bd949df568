"""Copies a run's state to host memory, so that training can go on while it is written."""

from typing import Any

import torch

from pimm.checkpoint.format import MARKER, encode
from pimm.parallel.tensors import is_sharded_tensor
from pimm.utils.torch_compat import with_local


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A layout such as channels_last is kept, since it chooses kernels."""
    return tensor.shape, tensor.stride(), tensor.dtype


class Snapshotter:
    """Keeps its buffers from one snapshot to the next: fresh memory costs several times the copy itself.

    So a snapshot is valid only until the next one is taken.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def take(self, state: dict[str, Any], shards_only: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The storable state, and apart from it the sharded tensors by key. Off rank 0 only those are needed."""
        spare, self._buffers = self._buffers, {}
        shards: dict[str, Any] = {}
        seen: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        devices = set()

        def copy(tensor: torch.Tensor, path: str) -> torch.Tensor:
            if tensor.layout is not torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            # Tied weights are copied, and stored, once.
            identity = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if identity not in seen:
                buffer, like = spare.pop(path, None), torch.empty_like(tensor, device="meta")
                if buffer is None or _form(buffer) != _form(like):
                    buffer = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, pin_memory=tensor.is_cuda)
                self._buffers[path] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                seen[identity] = (buffer, tensor)  # Holding the tensor keeps its address from being used again.
                devices.add(tensor.device)
            return seen[identity][0]

        def take(tensor: Any, path: str) -> Any:
            if not is_sharded_tensor(tensor):
                return None if shards_only else copy(tensor.detach(), path)
            shards[path] = with_local(tensor, copy(tensor.detach().to_local(), path))
            return {MARKER: "shard", "key": path, "shape": list(tensor.shape), "dtype": tensor.dtype}

        content = {key: encode(value, key, take) for key, value in state.items()}
        for device in devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        return content, shards
