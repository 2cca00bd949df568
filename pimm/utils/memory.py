"""Recognises an allocator's failure, and gets through one by working on fewer items at a time."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    messages = ("can't allocate memory", "MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(message in str(error) for message in messages)


def release_memory() -> None:
    """Free what a failed attempt has left. Call it outside the `except` block, whose traceback holds the tensors."""
    gc.collect()
    torch.cuda.empty_cache()


def in_halves(function: Callable[[Sequence[Item]], Result], items: Sequence[Item]) -> list[Result]:
    """`[function(items)]` or, where that runs out of memory, the results for each half of the items in turn."""
    try:
        return [function(items)]
    except RuntimeError as error:
        if not is_out_of_memory(error) or len(items) < 2:
            raise
    release_memory()
    middle = (len(items) + 1) // 2
    return in_halves(function, items[:middle]) + in_halves(function, items[middle:])
