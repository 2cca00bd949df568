"""Lets a module compute with tensors that are derived from its parameters."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pimm.utils import torch_compat


def use_placeholders(module: nn.Module, derive: Callable[[str, Tensor], Tensor]) -> None:
    """During each forward, put `derive(name, parameter)` in the place of each of the module's own parameters."""
    table = torch_compat.own_parameters(module)
    names = [name for name, parameter in table.items() if parameter is not None]
    set_aside: dict[str, Tensor] = {}

    def swap(*_: Any) -> None:
        set_aside.update({name: table[name] for name in names})
        table.update({name: derive(name, parameter) for name, parameter in set_aside.items()})

    def put_back(*_: Any) -> None:
        table.update(set_aside)
        set_aside.clear()

    if names:
        module.register_forward_pre_hook(swap)
        module.register_forward_hook(put_back, prepend=True, always_call=True)
