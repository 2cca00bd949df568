"""pimm trains PyTorch models from a Python config file.

The names below load on first use, so that `import pimm` does not import torch.
"""

from importlib import import_module
from typing import Any

from pimm import _moved

__version__ = "0.1.0"

_moved.install()

_HOMES = {
    "HOOKS": "pimm.engines.hooks.builder",
    "HookBase": "pimm.engines.hooks.default",
    "MODELS": "pimm.models.builder",
    "LOSSES": "pimm.models.builder",
    "DATASETS": "pimm.datasets.builder",
    "TRANSFORMS": "pimm.datasets.builder",
    "COLLATES": "pimm.datasets.builder",
    "REPLAY_AUGMENTS": "pimm.datasets.replay",
    "OPTIMIZERS": "pimm.utils.optimizer",
    "SCHEDULERS": "pimm.utils.scheduler",
    "TRAINERS": "pimm.engines.train",
    "TESTERS": "pimm.engines.test",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pimm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
