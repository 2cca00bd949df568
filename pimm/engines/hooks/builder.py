"""The registry of hooks, and the checks on a list of them."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pimm.engines.hooks.adopted import adopt_hook, is_foreign_hook
from pimm.engines.hooks.default import PHASES, HookBase
from pimm.utils.arguments import is_builtin, parameters
from pimm.utils.errors import ConfigError, closest
from pimm.utils.registry import Registry

logger = logging.getLogger("pimm")

HOOKS = Registry("hooks", ["pimm.engines.hooks"])

# The words in other trainers' names for our phases, such as `on_train_batch_end`. The first that occurs counts.
_MOMENTS = {"before": "before", "after": "after", "start": "before", "begin": "before", "end": "after"}
_UNITS = {"backward": "backward", "step": "step", "iter": "step", "batch": "step", "epoch": "epoch"}
_UNITS |= dict.fromkeys(("train", "training", "run", "fit"), "train")


def constructor_cfg(cfg: Any) -> Any:
    """`cfg` without its `name`, unless the hook's constructor asks for that. Any hook may be given a name."""
    if not isinstance(cfg, Mapping) or "name" not in cfg or "type" not in cfg:
        return cfg
    try:
        if "name" in parameters(HOOKS.resolve(cfg["type"]))[0]:
            return cfg
    except ConfigError:
        return cfg
    return {key: cfg[key] for key in cfg if key != "name"}


def build_hooks(cfg: Iterable[Any]) -> list[HookBase]:
    """Build each `dict(type=..., ...)` of the list. Hooks that are already built pass through."""
    hooks = []
    for index, entry in enumerate(cfg):
        hook = entry if isinstance(entry, HookBase) else HOOKS.build(constructor_cfg(entry), where=f"hooks[{index}]")
        if is_foreign_hook(hook):
            hook = adopt_hook(hook)
        if not isinstance(hook, HookBase):
            raise ConfigError(f"hooks[{index}] ({type(hook).__name__}): must subclass pimm.HookBase.")
        if isinstance(entry, Mapping) and entry.get("name") is not None:
            hook.name = entry["name"]
        _warn_of_near_misses(hook)
        hooks.append(hook)
    return hooks


def identities(hooks: Sequence[HookBase]) -> list[str]:
    """Each hook's `name`, else its type and its ordinal among the unnamed hooks of that type: `T`, `T#2`, ..."""
    seen: Counter[str] = Counter()
    result: list[str] = []
    for index, hook in enumerate(hooks):
        identity = hook.name
        if not isinstance(identity, str):
            kind = type(hook).__name__
            seen[kind] += 1
            identity = kind if seen[kind] == 1 else f"{kind}#{seen[kind]}"
        if identity in result:
            first = result.index(identity)
            raise ConfigError(f"hooks[{first}] and hooks[{index}] are both named {identity!r}. Give each its own name.")
        result.append(identity)
    return result


def _warn_of_near_misses(hook: HookBase) -> None:
    known = (*PHASES, "state_dict", "load_state_dict")
    for cls in type(hook).__mro__:
        if is_builtin(cls) or cls is object:
            continue
        for method, value in vars(cls).items():
            if callable(value) and not method.startswith("_") and method not in known:
                meant = closest(method, known, cutoff=0.85) or _phase_meant(method)
                if meant or method.startswith(("on_", "before_", "after_")):
                    hint = f"Did you mean {meant!r}?" if meant else f"The phases: {', '.join(PHASES)}."
                    logger.warning(f"{cls.__name__}.{method} is not a phase, so it never runs. {hint}")


def _phase_meant(method: str) -> str | None:
    words = method.split("_")
    moment, unit = (next((table[word] for word in table if word in words), None) for table in (_MOMENTS, _UNITS))
    return f"{moment}_{unit}" if f"{moment}_{unit}" in PHASES and words[0] in ("on", "before", "after") else None
