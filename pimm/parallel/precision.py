"""Settles the dtype of mixed precision between the config, the device and the model."""

import torch
from torch import nn

from pimm.config import Config
from pimm.config.hardware import has_bfloat16
from pimm.utils.errors import ConfigError

_HALF_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def settle_for_device(cfg: Config, device: torch.device) -> None:
    """Replace `amp_dtype="auto"`."""
    if cfg.amp_dtype == "auto":
        cfg._drawn.add("amp_dtype")
        lacks_bfloat16 = device.type == "cuda" and not has_bfloat16()
        cfg.amp_dtype = "float16" if lacks_bfloat16 else "bfloat16"


def settle_for_model(cfg: Config, model: nn.Module) -> None:
    """Make `amp_dtype` that of a model which is in half precision already."""
    name = _half_precision_of(model)
    if name in (None, cfg.amp_dtype) or not (cfg.enable_amp or cfg.eval_amp):
        return
    if "amp_dtype" in cfg._cli_options - cfg._drawn:
        raise ConfigError(f"amp_dtype={cfg.amp_dtype!r} has no effect on a model in {name}. Change the model's dtype.")
    cfg.amp_dtype = name


def needs_loss_scale(cfg: Config, model: nn.Module) -> bool:
    """Whether the backward pass runs in float16. torch cannot unscale gradients that are themselves float16."""
    if cfg.enable_amp:
        return cfg.amp_dtype == "float16"
    trained = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
    return _half_precision_of(model) == "float16" and torch.float16 not in trained


def _half_precision_of(model: nn.Module) -> str | None:
    """What a module states as its `compute_dtype`, or else bfloat16 if any weight is held in that."""
    for module in model.modules():
        if (stated := vars(module).get("compute_dtype")) in _HALF_NAMES:
            return _HALF_NAMES[stated]
    if any(parameter.dtype is torch.bfloat16 for parameter in model.parameters()):
        return "bfloat16"
    return None
