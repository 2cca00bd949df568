"""The registry of hooks, and the checks on a list of them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from inspect import isfunction
from types import CodeType
from typing import Any

from pimm.engines.hooks.adopted import adopt_hook, is_foreign_hook
from pimm.engines.hooks.default import PHASES, HookBase
from pimm.utils.arguments import is_builtin, parameters
from pimm.utils.errors import ConfigError, closest
from pimm.utils.registry import Registry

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
    return [build_hook(entry, index) for index, entry in enumerate(cfg)]


def build_hook(entry: Any, index: int) -> HookBase:
    """The hook of the config's `hooks[index]`."""
    hook = entry if isinstance(entry, HookBase) else HOOKS.build(constructor_cfg(entry), where=f"hooks[{index}]")
    if is_foreign_hook(hook):
        hook = adopt_hook(hook)
    if not isinstance(hook, HookBase):
        raise ConfigError(f"hooks[{index}] ({type(hook).__name__}): must subclass pimm.HookBase.")
    if isinstance(entry, Mapping) and entry.get("name") is not None:
        hook.name = entry["name"]
    if problem := _mistyped_phase(type(hook)):
        raise ConfigError(f"hooks[{index}]: {problem}")
    return hook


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


def _mistyped_phase(kind: type) -> str | None:
    """The refusal of a method that looks like a phase, is none, and that no other method of the hook calls."""
    known = (*PHASES, "state_dict", "load_state_dict")
    methods = _users_methods(kind)
    called: set[str] = set()
    for method in filter(isfunction, (method for _, method in methods.values())):
        called |= _names_in(method.__code__)
    for name, (owner, _) in methods.items():
        if name.startswith("_") or name in known or name in called:
            continue
        meant = closest(name, known, cutoff=0.85) or _phase_meant(name)
        if meant or name.startswith(("on_", "before_", "after_")):
            hint = f"Did you mean {meant!r}?" if meant else f"The phases: {', '.join(PHASES)}."
            return f"{owner.__name__}.{name} is not a phase, so it never runs. {hint} Name a helper _{name}."
    return None


def _users_methods(kind: type) -> dict[str, tuple[type, Any]]:
    """Each method that is not pimm's, with the class that defines it."""
    methods: dict[str, tuple[type, Any]] = {}
    for base in kind.__mro__[:-1]:
        if not is_builtin(base):
            methods |= {name: (base, value) for name, value in vars(base).items() if callable(value)}
    return methods


def _names_in(code: CodeType) -> set[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def _phase_meant(method: str) -> str | None:
    words = method.split("_")
    if words[0] not in ("on", "before", "after"):
        return None
    moment = next((moment for word, moment in _MOMENTS.items() if word in words), None)
    unit = next((unit for word, unit in _UNITS.items() if word in words), None)
    phase = f"{moment}_{unit}"
    return phase if phase in PHASES else None
