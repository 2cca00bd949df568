"""Which parts of a model are in training mode."""

from collections.abc import Mapping

from torch import nn


def training_modes(model: nn.Module) -> dict[str, bool]:
    """Each module's `training`, by its name."""
    return {name: module.training for name, module in model.named_modules()}


def set_training_modes(model: nn.Module, modes: Mapping[str, bool]) -> None:
    """Put the named modules into these modes, through their own `train`, in which a model may choose its kernels."""
    for name, module in model.named_modules():  # Parents come first, since their `train` reaches their children.
        if name in modes and module.training != modes[name]:
            module.train(modes[name])
            module.training = modes[name]
