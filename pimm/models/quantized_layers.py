"""The linear layers of bitsandbytes, made to behave alike in training and evaluation, and on any batch."""

from collections.abc import Callable
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn
from torch.nn import functional

from pimm.models.quantization import QuantizedLinear


class _WithoutWeightInState(QuantizedLinear):
    bias: nn.Parameter | None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias if keep_vars else self.bias.detach()


class Linear4bit(_WithoutWeightInState, bitsandbytes.nn.Linear4bit):  # type: ignore[misc]
    """`layer` with its weight in NF4."""

    def __init__(self, layer: nn.Linear) -> None:
        dtype = layer.weight.dtype
        super().__init__(layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta")
        weight = bitsandbytes.nn.Params4bit(layer.weight.detach(), quant_type="nf4", module=self)
        self.weight = weight.to(layer.weight.device)
        self.bias = layer.bias
        # On some CPUs the first evaluation would repack the weight for a kernel that has no backward.
        self.support_avx512bf16_for_cpu = False


class Linear8bit(_WithoutWeightInState, bitsandbytes.nn.Linear8bitLt):  # type: ignore[misc]
    """`layer` with its weight in int8.

    The library's own forward also rounds the activations, and picks their outliers over the whole batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, False, has_fp16_weights=False, device="meta")
        self.compute_dtype = layer.weight.dtype
        weight = bitsandbytes.nn.Int8Params(layer.weight.detach(), requires_grad=False)
        self.weight = weight.to(layer.weight.device)
        self.weight.CB = None  # A second name for the weight, which would stay behind when that moves.
        self.bias = layer.bias

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear8bit":
        scales = self.weight.SCB
        super()._apply(function, recurse)
        self.weight.SCB = scales.to(self.weight.device)
        return self

    def forward(self, x: Tensor) -> Tensor:
        output = _Int8Product.apply(x.to(self.compute_dtype), self.weight.data, self.weight.SCB)
        if self.bias is not None:
            output = output + self.bias
        return output.to(x.dtype)


class _Int8Product(torch.autograd.Function):
    """Unpacks the weight again in backward, instead of keeping it at full size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(weight, scales)
        return functional.linear(x, _unpacked(weight, scales, x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, scales = ctx.saved_tensors
        return gradient @ _unpacked(weight, scales, gradient.dtype), None, None


def _unpacked(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return bitsandbytes.functional.int8_vectorwise_dequant(weight, scales).to(dtype)
