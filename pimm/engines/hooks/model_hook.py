"""Lets a model take part in the lifecycle."""

import weakref
from typing import Any

from pimm.engines.hooks.adopted import ForeignTrainer, is_foreign_hook
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class ModelHook(HookBase):
    """Forwards every phase to a model that is also a `HookBase`, pimm's or Pointcept's, and does nothing for any other.

    The trainer adds it by itself, as the first hook. List it only to give the model's phases another place.
    Such a model saves what it must remember in its buffers, or with torch's `get_extra_state`.
    """

    needs_after_backward = False
    _model: Any = None

    def check_setup(self) -> None:
        model: Any = self.trainer.module
        kind = type(model)
        if isinstance(model, HookBase) or is_foreign_hook(model):
            if kind.state_dict is HookBase.state_dict:
                raise ConfigError(
                    f"{kind.__name__} takes state_dict from HookBase, so its weights would not be saved. "
                    "List nn.Module before HookBase among its bases."
                )
            trainer = weakref.proxy(self.trainer)
            model.trainer = ForeignTrainer(trainer) if is_foreign_hook(model) else trainer
            self._model = model
            self.needs_after_backward = (
                getattr(kind, "after_backward", HookBase.after_backward) is not HookBase.after_backward
            )
        self._forward("check_setup")

    def _forward(self, phase: str) -> None:
        if (method := getattr(self._model, phase, None)) is not None:
            method()

    def before_train(self) -> None:
        self._forward("before_train")

    def before_epoch(self) -> None:
        self._forward("before_epoch")

    def before_step(self) -> None:
        self._forward("before_step")

    def after_backward(self) -> None:
        self._forward("after_backward")

    def after_step(self) -> None:
        self._forward("after_step")

    def after_epoch(self) -> None:
        self._forward("after_epoch")

    def after_train(self) -> None:
        self._forward("after_train")

    def close(self) -> None:
        self._forward("close")

    def rehearse(self) -> None:
        self._forward("rehearse")
