"""Public names that are imported at their first use."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(module: str, **homes: str) -> Callable[[str], Any]:
    """The `__getattr__` of `module`. `homes` gives the module that defines each of its names."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    return find
