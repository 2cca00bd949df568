"""pimm trains PyTorch models from a Python config file.

The names below load on first use, so that `import pimm` does not import torch.
"""

from pimm.utils.lazy import lazy_names

__version__ = "0.1.0"

_HOMES = {
    "HOOKS": "pimm.engines.hooks.builder",
    "HookBase": "pimm.engines.hooks.default",
    "MODELS": "pimm.models.builder",
    "LOSSES": "pimm.models.builder",
    "DATASETS": "pimm.datasets.builder",
    "TRANSFORMS": "pimm.datasets.builder",
    "COLLATES": "pimm.datasets.builder",
    "REPLAY_AUGMENTS": "pimm.datasets.replay",
    "OPTIMIZERS": "pimm.optim.optimizers",
    "SCHEDULERS": "pimm.optim.schedulers",
    "TRAINERS": "pimm.engines.train",
    "PREDICTORS": "pimm.evaluation.predictor",
    "load_predictor": "pimm.evaluation.predictor",
    "TESTERS": "pimm.engines.test",
}
__all__ = list(_HOMES)

__getattr__ = lazy_names(__name__, **_HOMES)
