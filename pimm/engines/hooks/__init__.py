"""Hooks. Every built-in hook can be imported from here by name."""

from typing import Any

from pimm.engines.hooks.builder import HOOKS, build_hooks
from pimm.engines.hooks.default import HookBase
from pimm.engines.hooks.every_n import EveryN

__all__ = ["HOOKS", "EveryN", "HookBase", "build_hooks"]


def __getattr__(name: str) -> Any:
    if name[:1].isupper() and (hook := HOOKS.get(name)) is not None:
        return hook
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
