"""Chooses among torch's attention kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def kernels_for_changing_shapes(device: torch.device) -> AbstractContextManager[Any]:
    """Leaves out cuDNN, which torch prefers on Hopper and Blackwell, and which builds a graph for each new shape.

    In training, put it around the call of attention alone. Activation checkpointing must find the same kernel again.
    """
    return sdpa_kernel(_ALL_BUT_CUDNN) if device.type == "cuda" else nullcontext()
