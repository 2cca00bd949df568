"""Loads, overrides, checks and writes configs.

The names below load on first use, so that the command line can parse its flags without importing mmengine.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Config": "config",
    "ConfigDict": "config",
    "load_config": "load",
    "make_config": "load",
    "add_import_dir": "imports",
    "dump_config": "dump",
    "Unwritten": "dump",
    "default_hooks": "runtime",
    "has_gpu": "hardware",
    "has_bfloat16": "hardware",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
