"""Copies a run's state to host memory, so that training can go on while it is written."""

import threading
from collections import defaultdict, deque
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch

from pimm.checkpoint.format import MARKER, encode
from pimm.parallel.dtensors import is_sharded_tensor, local
from pimm.utils.nested import map_leaves
from pimm.utils.torch_compat import with_local


class _Form(NamedTuple):
    """What a tensor's buffer is like. A layout such as channels_last is kept, since it chooses kernels."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Form":
        return cls(tensor.shape, torch.empty_like(tensor, device="meta").stride(), tensor.dtype, tensor.device)

    def allocate(self) -> torch.Tensor:
        is_cuda = self.device.type == "cuda"
        with torch.cuda.device(self.device) if is_cuda else nullcontext():  # A new thread would pin through GPU 0.
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, pin_memory=is_cuda)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Tied weights share it, and so are copied and stored once."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Snapshotter:
    """Keeps its buffers from one snapshot to the next: fresh memory costs several times the copy itself.

    So a snapshot is valid only until the next one is taken.
    """

    def __init__(self) -> None:
        self._buffers: defaultdict[_Form, deque[torch.Tensor]] = defaultdict(deque)
        self._reserving: threading.Thread | None = None

    def reserve(self, state: Any, shards_only: bool = False) -> None:
        """Take the memory for a first snapshot of a state like this one, on another thread."""
        forms = {}

        def note(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and (is_sharded_tensor(leaf) or (_is_plain(leaf) and not shards_only)):
                forms[_identity(local(leaf))] = _Form.of(local(leaf))
            return leaf

        def allocate() -> None:
            with suppress(RuntimeError):  # If memory is short, the snapshot itself says so.
                for form in forms.values():
                    self._buffers[form].append(form.allocate().zero_())  # Pages are taken when first written.

        if not self._buffers and self._reserving is None:
            map_leaves(state, note, share=True)
            self._reserving = threading.Thread(target=allocate, name="pimm-reserve")
            self._reserving.start()

    def take(self, state: dict[str, Any], shards_only: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """The storable state, and apart from it the sharded tensors by key. Off rank 0 only those are needed."""
        if self._reserving is not None:
            self._reserving.join()
        spare = self._buffers
        self._buffers = defaultdict(deque)
        shards: dict[str, Any] = {}
        seen: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if not _is_plain(tensor):
                return tensor.to("cpu", copy=True)
            if (identity := _identity(tensor)) not in seen:
                form = _Form.of(tensor)
                buffer = spare[form].popleft() if spare[form] else form.allocate()
                self._buffers[form].append(buffer.copy_(tensor, non_blocking=tensor.is_cuda))
                seen[identity] = (buffer, tensor)  # Holding the tensor keeps its address from being used again.
            return seen[identity][0]

        def take(tensor: Any, path: str) -> Any:
            if not is_sharded_tensor(tensor):
                return None if shards_only else copy(tensor.detach())
            shards[path] = with_local(tensor, copy(tensor.detach().to_local()))
            return {MARKER: "shard", "key": path, "shape": list(tensor.shape), "dtype": tensor.dtype}

        content = {key: encode(value, key, take) for key, value in state.items()}
        for device in {form.device for form in self._buffers if form.device.type == "cuda"}:
            torch.cuda.current_stream(device).synchronize()
        return content, shards
