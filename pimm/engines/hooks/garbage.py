"""Puts Python's garbage collection on a schedule."""

import gc
import os
import weakref

import torch

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils.errors import ConfigError

_holding_off: "weakref.WeakSet[GarbageHandler]" = weakref.WeakSet()


def _resume_in_child() -> None:
    """A forked loader worker has no hook to collect for it, and would otherwise grow without bound."""
    if _holding_off:
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)


@HOOKS.register_module()
class GarbageHandler(HookBase):
    """Collects garbage on a schedule, so that all ranks pause together.

    Args:
        interval: The steps between two collections.
        disable_auto: Turns Python's own collection off during training.
        empty_cache: Also frees the CUDA cache.
    """

    draws_random = False

    def __init__(self, interval: int = 150, disable_auto: bool = True, empty_cache: bool = False) -> None:
        if interval < 1:
            raise ConfigError(f"interval={interval} must be at least 1.")
        self.interval = interval
        self.disable_auto = disable_auto
        self.empty_cache = empty_cache

    def before_train(self) -> None:
        if self.disable_auto and gc.isenabled():
            _holding_off.add(self)
            gc.disable()

    def after_step(self) -> None:
        if self.trainer.global_step % self.interval == 0:
            self.rehearse()

    def rehearse(self) -> None:
        gc.collect()
        if self.empty_cache:
            torch.cuda.empty_cache()

    def after_train(self) -> None:
        self.close()

    def close(self) -> None:
        if self in _holding_off:
            _holding_off.remove(self)
            gc.enable()
