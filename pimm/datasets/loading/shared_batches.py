"""How what a worker has loaded, or its error, travels to the trainer."""

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from pimm.utils.errors import ConfigError, SampleError, StorageError, format_error
from pimm.utils.nested import map_leaves

_INLINE_BYTES = 2**17


class WorkerTraceback(Exception):
    """The traceback of an error in a loader worker."""


class Failure(NamedTuple):
    """An error as text, because the exception itself may not survive pickling."""

    kind: type[Exception]
    message: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        for kind in (ConfigError, SampleError, StorageError):
            if isinstance(error, kind):
                return cls(kind, str(error), format_error(error))
        return cls(RuntimeError, f"Loading failed in a worker: {type(error).__name__}: {error}", format_error(error))


def _tensor_of(array: Any, strides: tuple[int, ...]) -> torch.Tensor:
    """In torch's own memory, because the alignment of an operand can change the order of a sum."""
    values = torch.from_numpy(array)
    return torch.empty_strided(array.shape, strides, dtype=values.dtype, device="cpu").copy_(values)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        # Passing a shared-memory handle costs far more than copying a small tensor through the pipe.
        if type(value) is torch.Tensor and value.layout is torch.strided and value.nbytes <= _INLINE_BYTES:
            try:
                if value.is_contiguous():  # Other layouts choose other kernels, so they must arrive as they are.
                    return _tensor_of, (value.numpy(), value.stride())
            except (TypeError, RuntimeError):
                pass
        return NotImplemented


def pack(value: Any) -> memoryview:
    """`value` pickled, with its large tensors in shared memory."""
    buffer = io.BytesIO()
    _Pickler(buffer, 4).dump(value)
    return buffer.getbuffer()


def _can_pin(value: Any) -> bool:
    return hasattr(value, "pin_memory")


def pin(batch: Any) -> Any:
    """`batch` in page-locked memory, from which a copy to a GPU does not block. Each tensor keeps its layout."""

    def pinned(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.pin_memory() if _can_pin(leaf) else leaf
        if not leaf.is_cpu or leaf.layout is not torch.strided:
            return leaf
        return (leaf.clone() if 0 in leaf.stride() else leaf).pin_memory()  # An expanded one cannot be copied into.

    return map_leaves(batch, pinned, _can_pin, share=True)
