"""Frozen base weights in 4 or 8 bits, through bitsandbytes, for training LoRA on a model that would not fit."""

import logging
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pimm.utils.errors import ConfigError, import_extra

logger = logging.getLogger("pimm")


class QuantizedLinear(nn.Module):
    """The base of the layers that `quantize_linear_layers` makes. Their weights are in no state dict."""

    #: Stands for the full-precision weight and the number of bits. Quantized bytes may differ between machines.
    source_checksum: bytes


def check_quantize(quantize: str | None, has_lora: bool) -> None:
    """Refuse a `quantize` setting that cannot work, before any weight is loaded."""
    if quantize is None:
        return
    if quantize not in ("4bit", "8bit"):
        raise ConfigError(f"quantize={quantize!r} must be '4bit', '8bit' or None.")
    if not has_lora:
        raise ConfigError(f"quantize={quantize!r} freezes the weights, so it needs lora=dict(...) to train.")
    import_extra("bitsandbytes", "quantize")


def quantize_linear_layers(model: nn.Module, quantize: str, keep: Sequence[str] = ()) -> None:
    """Replace each `nn.Linear` of `model`, but for those whose name contains a word of `keep`. Call it before LoRA.

    A word that begins with ^ matches only the start of a name.
    "4bit" is NF4 with double quantization (QLoRA, arXiv 2305.14314). "8bit" scales each row to int8. Either computes in
    the type that the weight had, and leaves activations alone, so a sample's result does not depend on its batch.
    """
    check_quantize(quantize, has_lora=True)
    from pimm.models.quantized_layers import Linear4bit, Linear8bit

    kind = Linear4bit if quantize == "4bit" else Linear8bit
    total = sum(parameter.numel() for parameter in model.parameters())
    linear = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    names = [name for name in linear if not any(word in f"^{name}" for word in keep)]
    if not names:
        raise ConfigError(f"quantize={quantize!r} finds no nn.Linear in {type(model).__name__}. Leave it out.")
    quantized = 0
    for name in names:
        layer = model.get_submodule(name)
        weight = layer.get_parameter("weight")
        replacement = kind(layer)  # type: ignore[arg-type]
        replacement.source_checksum = f"{quantize} {checksum_of(weight)}".encode()
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacement)
        quantized += weight.numel()
    setattr(model, f"is_loaded_in_{quantize}", True)  # peft chooses its layers by this.
    logger.info(f"quantize={quantize!r} holds {quantized / total:.0%} of the {total / 1e6:,.0f} million weights.")


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, QuantizedLinear) for module in model.modules())


def checksum_of(tensor: Tensor, start: int = 0) -> int:
    """The CRC-32 of the tensor's bytes, going on from `start`."""
    data = tensor.detach().to("cpu", copy=True).reshape(-1).view(torch.uint8)  # NumPy pins the storage that it sees.
    return zlib.crc32(data.numpy().data, start)
