"""Turns the dotted paths in a config into objects, unless they come from a run that the user has not vouched for."""

import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pimm.utils.errors import ConfigError

# Each dotted path that someone else's run names, and that run.
_distrusted: dict[str, str] = {}


class UntrustedCodeError(ConfigError):
    """Opening a run would execute code that the user has not vouched for."""

    def __init__(self, run: object, what: str) -> None:
        super().__init__(
            f"{run} {what}, and this user did not train it here. If you trust its author, pass --trust-code."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigError, self.args


def distrust(names: Iterable[str], run: str) -> None:
    """Have `resolve_name` refuse these dotted paths, which `run` names, unless they are harmless."""
    _distrusted.update(dict.fromkeys(names, run))


def trust(names: Iterable[str]) -> None:
    """Undo `distrust`, for paths that the user has named too."""
    for name in names:
        _distrusted.pop(name, None)


def resolve_name(name: str) -> Any:
    """The object at a dotted path such as `torch.nn.Linear`."""
    if name not in _distrusted:
        return pkgutil.resolve_name(name)
    package = _top_level(name)
    if package in ("torch", "pimm") or is_users_module(package):
        target = pkgutil.resolve_name(name)
        if _is_harmless(target):
            return target
    raise UntrustedCodeError(_distrusted[name], f"names the code {name}")


def _is_harmless(target: Any) -> bool:
    """Whether it is a dtype, a layer, an optimizer or a schedule, or else code that the user wrote."""
    import torch

    if isinstance(target, torch.dtype):
        return True
    package = _top_level(getattr(target, "__module__", None) or "builtins")
    if package in ("torch", "pimm"):
        bases = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
        return isinstance(target, type) and issubclass(target, bases)
    return is_users_module(package)


def is_users_module(name: str) -> bool:
    """Whether the module is on the Python path already, and is neither Python's nor an installed package."""
    try:
        spec = find_spec(_top_level(name))
    except ValueError:
        return False
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return bool(places) and not any(is_installed(Path(str(place))) for place in places or ())


def is_installed(path: Path) -> bool:
    """Whether a file or folder belongs to Python or to an installed package."""
    if {"site-packages", "dist-packages"} & set(path.parts):  # A cluster's modules put others on the path.
        return True
    prefixes = {sys.prefix, sys.base_prefix, site.getuserbase()}
    folders = [Path(prefix, part) for prefix in prefixes for part in ("lib", "lib64", "bin")]
    return any(path.is_relative_to(folder) for folder in (*folders, Path(sysconfig.get_path("stdlib"))))


def _top_level(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]
