"""Keeps some layers out of mixed precision."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class DtypeOverrider(HookBase):
    """Runs the layers whose class name holds one of `class_patterns` in float32, outside autocast.

    Args:
        dtype: Must be "float32".
        override_parameters: Has no effect, since the weights of a model under autocast are float32.
        methods_to_override: Must be ["forward"].
    """

    draws_random = False

    def __init__(
        self,
        class_patterns: Sequence[str] = ("LayerNorm",),
        dtype: str = "float32",
        override_parameters: bool = False,
        methods_to_override: Sequence[str] = ("forward",),
    ) -> None:
        if dtype != "float32" or list(methods_to_override) != ["forward"]:
            raise ConfigError("Only dtype='float32' and methods_to_override=['forward'] are supported.")
        self.class_patterns = class_patterns
        self._contexts: list[torch.autocast] = []

    def check_setup(self) -> None:
        modules = self.trainer.module.modules()
        matching = [module for module in modules if any(word in type(module).__name__ for word in self.class_patterns)]
        if not matching:
            raise ConfigError(f"class_patterns={self.class_patterns} matches no layer of the model.")
        for module in matching:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, inputs: tuple[object, ...]) -> tuple[object, ...]:
        self._contexts.append(torch.autocast(self.trainer.device.type, enabled=False).__enter__())
        return tuple(_widened(value) for value in inputs)

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        self._contexts.pop().__exit__(None, None, None)


def _widened(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value
