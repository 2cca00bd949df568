"""Short digests of batches and of what objects remember, by which two runs are compared."""

import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from pimm.checkpoint.format import digest
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.hook_runner import overrides
from pimm.utils import torch_compat
from pimm.utils.arguments import is_builtin

_DEPTH = 6
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


def fingerprint(value: Any) -> int:
    """Equal for equal content. Parts of the trainer, and objects that show no content, count by their type alone."""
    return zlib.crc32(repr(_content(value, _DEPTH)).encode("utf-8", "backslashreplace"))


def _content(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | complex | str | bytes | np.generic):
        return value
    if isinstance(value, torch.Tensor):
        return digest(value.to_local() if hasattr(value, "to_local") else value, "")
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, torch.Generator):
        return _content(value.get_state(), 0)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if depth == 0 or isinstance(value, type | HookBase):
        return None
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    elif hasattr(value, "getstate"):  # random.Random
        value = value.getstate()
    elif hasattr(value, "__dataclass_fields__") or _is_plain_object(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping):
        return [(str(key), _content(child, depth - 1)) for key, child in value.items()]
    if isinstance(value, list | tuple | deque | set | frozenset):
        items = [_content(child, depth - 1) for child in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    return type(value).__name__


def _is_plain_object(value: Any) -> bool:
    """A small class of the user's, such as a running mean."""
    library = type(value).__module__.partition(".")[0]
    is_known = library in ("pimm", "torch", "builtins", "logging", "threading", "mmengine", "wandb", "_io")
    return not (is_known or callable(value) or hasattr(value, "comm_info") or hasattr(value, "__getitem__"))


def memory_of(trainer: Any) -> dict[tuple[str, str], int]:
    """A digest for each (owner, attribute) of the hooks and of the model's modules."""
    digests = {}
    for identity, hook in trainer.calls.hooks.items():
        owner = f"the hook {identity}"
        if is_builtin(type(hook)):
            if overrides(hook, "state_dict"):
                digests[owner, "state_dict()"] = fingerprint(hook.state_dict())
            continue
        # What pimm's own classes keep for one process, such as timings, is theirs to judge.
        bases = (base for base in type(hook).__mro__ if is_builtin(base))
        methods = (value for base in bases for value in vars(base).values() if hasattr(value, "__code__"))
        inherited = {name for method in methods for name in method.__code__.co_names if name.startswith("_")}
        digests |= _attributes(owner, "", hook, inherited | {"trainer"})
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
