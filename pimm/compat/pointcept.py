"""Takes whatever pimm lacks from an installed Pointcept: models, losses, datasets, transforms, hooks and testers.

Name this module in a config: `custom_imports = dict(imports=["pimm.compat.pointcept"])`.
"""

import logging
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


def _their_registries() -> dict[str, Any]:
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


def _look_up(ours: Registry, their_get: Any, name: str) -> Any:
    """How an adopted class finds its parts: the user's own first, then Pointcept's, which it expects, then pimm's."""
    own = ours.get(name)
    return own if own is not None and not is_builtin(own) else their_get(name) or own


def _share_the_log() -> None:
    import_module("pointcept.utils.logger").logger_initialized["pointcept"] = True  # So it adds no handlers.
    theirs = logging.getLogger("pointcept")
    theirs.handlers.clear()
    theirs.parent, theirs.propagate = get_root_logger(), True
    theirs.setLevel(logging.INFO)


def _adopt() -> None:
    for name, theirs in _their_registries().items():
        ours = getattr(pimm, name)
        ours.adopt(AdoptedTesters(theirs) if name == "TESTERS" else theirs, prefer="ours")
        if name not in ("HOOKS", "TESTERS"):
            theirs.get = partial(_look_up, ours, theirs.get)
    _share_the_log()
    # Pointcept's instance code calls this, which NumPy 2.4 removed.
    vars(np).setdefault("in1d", lambda values, among, **options: np.isin(np.ravel(values), among, **options))


_adopt()
