"""Finds mistakes before training starts: in the config's components, and in the list of hooks."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pimm.datasets.builder import DATASETS, TRANSFORMS
from pimm.datasets.replay.settings import replay_problems
from pimm.engines.hooks.builder import HOOKS, constructor_cfg
from pimm.engines.hooks.default import HookBase
from pimm.models.builder import LOSSES, MODELS
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError
from pimm.utils.optimizer import OPTIMIZERS
from pimm.utils.registry import Registry
from pimm.utils.scheduler import SCHEDULERS

logger = logging.getLogger("pimm")

_STAGES = ("collate", "packing", "replay")
# Arguments of pimm's own classes that hold further components.
_NESTED = {"transform": TRANSFORMS, "datasets": DATASETS, "backbone": MODELS, "criteria": LOSSES}


def component_problems(cfg: Any) -> list[str]:
    """Unknown types and arguments, found without building anything."""
    problems: list[str] = []
    # An entry that is missing, or is no dict, is `config_problems`' to report.
    train, data, model, optimizer, scheduler = (
        value if isinstance(value := cfg.get(key), Mapping) else None
        for key in ("train", "data", "model", "optimizer", "scheduler")
    )
    if (train or {}).get("type") in ("DefaultTrainer", "Trainer"):  # Another trainer may read these in its own way.
        problems += [] if model is None else _walk(MODELS, model, "model")
        for name, entry in (data or {}).items():
            is_used = name == "train" or (name == "val" and cfg.evaluate)
            is_overridden = any(key.startswith(f"data.{name}.") for key in cfg._cli_options)
            if isinstance(entry, Mapping) and (is_used or (is_overridden and name not in _STAGES and "type" in entry)):
                problems += _walk(DATASETS, entry, f"data.{name}")
            if isinstance(entry, Mapping) and name == "replay":
                problems += replay_problems(entry)
        problems += [] if optimizer is None else OPTIMIZERS.problems(optimizer, "optimizer", ["params"])
        if scheduler is not None:
            arguments = {key: scheduler[key] for key in scheduler if key != "total_steps"}
            problems += SCHEDULERS.problems(arguments, "scheduler", ["optimizer", "total_steps"])
    for index, entry in enumerate(cfg.hooks if isinstance(cfg.hooks, list | tuple) else ()):
        if not isinstance(entry, HookBase):
            problems += HOOKS.problems(constructor_cfg(entry), f"hooks[{index}]")
    return problems


def _walk(registry: Registry, entry: Any, where: str) -> Iterator[str]:
    yield from registry.problems(entry, where)
    try:
        if not is_builtin(registry.resolve(entry.get("type"))):
            return
    except ConfigError:
        return
    for key, inner in _NESTED.items():
        value = entry.get(key)
        items = [(f"[{i}]", item) for i, item in enumerate(value)] if isinstance(value, list | tuple) else [("", value)]
        for suffix, item in items:
            if isinstance(item, Mapping):
                yield from _walk(inner, item, f"{where}.{key}{suffix}")


def check_hooks(hooks: Sequence[HookBase], cfg: Any, saves: bool) -> None:
    """Refuse two choosers of the best checkpoint, and warn of a run that would keep or measure nothing."""
    choosers = [
        f"hooks[{index}] ({type(hook).__name__})" for index, hook in enumerate(hooks) if hook.select_best is True
    ]
    if len(choosers) > 1:
        raise ConfigError(f"{' and '.join(choosers)} each choose model_best.pth. Set select_best=False on all but one.")
    if cfg.test_only:
        return
    # A hook written for Pointcept declares nothing, so go by its name and by what its code touches.
    foreign = [hook for hook in hooks if not is_builtin(type(hook))]
    if not saves and not any(_mentions(hook, "save") for hook in foreign):
        logger.warning("No hook saves checkpoints. Add dict(type='CheckpointSaver') to hooks.")
    evaluates = any(hook.evaluates for hook in hooks) or any(_mentions(hook, "val_loader") for hook in foreign)
    if cfg.evaluate and cfg.data.get("val") and not evaluates:
        logger.warning("data.val is set, and no hook evaluates it. Add an evaluator to hooks, or set evaluate=False.")


def _mentions(hook: HookBase, name: str) -> bool:
    functions = (value for cls in type(hook).__mro__ for value in vars(cls).values() if hasattr(value, "__code__"))
    return any(name in function.__code__.co_names for function in functions)
