"""Short digests of batches and of what objects remember, by which two runs are compared."""

import inspect
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch

from pimm.engines.hooks.default import HookBase, overrides
from pimm.engines.train import Trainer
from pimm.utils import torch_compat
from pimm.utils.arguments import is_builtin
from pimm.utils.digest import content_digest

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_LIBRARIES = ("pimm", "torch", "builtins", "logging", "threading", "mmengine", "wandb", "_io")


def fingerprint(value: Any) -> int:
    """Equal for equal content. Parts of the trainer, and objects that show no content, count by their type alone."""
    return content_digest(value, _is_opaque)


def _is_opaque(value: Any) -> bool:
    """Anything but a dataclass or a small class of the user's, such as a running mean."""
    if isinstance(value, HookBase | Trainer):
        return True
    if is_dataclass(value):
        return False
    is_from_library = type(value).__module__.partition(".")[0] in _LIBRARIES
    return is_from_library or callable(value) or hasattr(value, "__getitem__")


def _private_names_of_bases(hook: object) -> set[str]:
    """The private attributes that pimm's own bases use. They hold what lasts for one process, such as timings."""
    names: set[str] = set()
    for base in filter(is_builtin, type(hook).__mro__):
        for method in filter(inspect.isfunction, vars(base).values()):
            names.update(method.__code__.co_names)
    return {name for name in names if name.startswith("_")}


def memory_of(trainer: Trainer) -> dict[tuple[str, str], int]:
    """A digest for each (owner, attribute) of the hooks and of the model's modules."""
    digests = {}
    for identity, hook in trainer.hook_runner.hooks.items():
        owner = f"the hook {identity}"
        if is_builtin(type(hook)):
            if overrides(hook, "state_dict"):
                digests[owner, "state_dict()"] = fingerprint(hook.state_dict())
            continue
        digests |= _attributes(owner, "", hook, _private_names_of_bases(hook) | {"trainer"})
    for name, module in trainer.module.named_modules():
        prefix = f"{name}." if name else ""
        digests |= _attributes("the model", prefix, module, _MODULE_INTERNALS | {"trainer"})
        for key in torch_compat.unsaved_buffer_names(module):
            digests["the model", prefix + key] = fingerprint(getattr(module, key, None))
    return digests


def _attributes(owner: str, prefix: str, holder: Any, ignored: Any) -> dict[tuple[str, str], int]:
    digests = {}
    for name in vars(holder).keys() - ignored:
        with suppress(Exception):  # An object that cannot be looked into is no reason to fail a check.
            digests[owner, prefix + name] = fingerprint(vars(holder)[name])
    return digests
