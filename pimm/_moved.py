"""Keeps the import paths of modules that have moved working, in users' programs and in stored configs."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: A former module, and the modules that now hold its names.
MOVED: dict[str, tuple[str, ...]] = {
    # Point clouds.
    # Language, image+text and diffusion.
    # Loading.
    # The engine.
}


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{name}.") for other in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__]:
            names = vars(import_module(home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def install() -> None:
    """Serve the former paths. Real modules are found first."""
    sys.meta_path.append(_Forwarder())
