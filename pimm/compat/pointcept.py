"""Takes whatever pimm lacks from an installed Pointcept: models, losses, datasets, transforms, hooks and testers.

Name this module in a config: `custom_imports = dict(imports=["pimm.compat.pointcept"])`.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import pimm
from pimm.compat.testers import AdoptedTesters
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError
from pimm.utils.logger import get_root_logger
from pimm.utils.registry import Registry

_HOMES = {
    "MODELS": "pointcept.models.builder",
    "LOSSES": "pointcept.models.losses.builder",
    "DATASETS": "pointcept.datasets.builder",
    "TRANSFORMS": "pointcept.datasets.transform",
    "HOOKS": "pointcept.engines.hooks.builder",
    "TESTERS": "pointcept.engines.test",
}


def _pointcept_registries() -> dict[str, Any]:
    try:
        registries = {name: getattr(import_module(home), name) for name, home in _HOMES.items()}
    except ImportError as error:
        raise ConfigError(
            f"pimm.compat.pointcept cannot import Pointcept: {error}. Put its clone on PYTHONPATH, or start from that "
            "folder, and install what its README lists."
        ) from error
    with suppress(ImportError):  # Pointcept leaves this import to those who have built Swin3D's extensions.
        import_module("pointcept.models.swin3d")
    return registries


def _look_up(registry: Registry, pointcept_get: Callable[[str], Any], name: str) -> Any:
    """How an adopted class finds its parts: the user's class first, then Pointcept's, which it expects, then pimm's."""
    registered = registry.get(name)
    if registered is not None and not is_builtin(registered):
        return registered
    return pointcept_get(name) or registered


def _share_the_log() -> None:
    import_module("pointcept.utils.logger").logger_initialized["pointcept"] = True  # So it adds no handlers.
    logger = logging.getLogger("pointcept")
    logger.handlers.clear()
    logger.parent = get_root_logger()
    logger.propagate = True
    logger.setLevel(logging.INFO)


def _adopt() -> None:
    for name, source in _pointcept_registries().items():
        registry = getattr(pimm, name)
        registry.adopt(AdoptedTesters(source) if name == "TESTERS" else source, prefer="ours")
        if name not in ("HOOKS", "TESTERS"):
            source.get = partial(_look_up, registry, source.get)
    _share_the_log()
    # Pointcept's instance code calls this, which NumPy 2.4 removed.
    vars(np).setdefault("in1d", lambda values, among, **options: np.isin(np.ravel(values), among, **options))


_adopt()
