"""Finds mistakes before training starts: in the config's components."""

from collections.abc import Iterator, Mapping
from typing import Any

from pimm.datasets.builder import COLLATES, DATASETS, TRANSFORMS
from pimm.datasets.replay.settings import replay_problems
from pimm.engines.hooks.builder import HOOKS, constructor_cfg
from pimm.engines.hooks.default import HookBase
from pimm.engines.test import TESTERS
from pimm.models.builder import LOSSES, MODELS
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError
from pimm.optim.optimizers import OPTIMIZERS
from pimm.utils.registry import Registry
from pimm.optim.schedulers import SCHEDULERS

_OUR_TRAINERS = ("DefaultTrainer", "Trainer", "MultiDatasetTrainer", "PartialSampledTrainer")
_STAGES = ("collate", "packing", "replay")
# Arguments of pimm's own classes that hold further components.
_NESTED = {"transform": TRANSFORMS, "datasets": DATASETS, "backbone": MODELS, "criteria": LOSSES}


def component_problems(cfg: Any, tests: bool = False) -> list[str]:
    """Unknown types and arguments, found without building anything. `tests` includes what `pimm test` would build."""
    problems: list[str] = []
    # An entry that is missing, or is no dict, is `config_problems`' to report.
    train, data, model, optimizer, scheduler = (
        value if isinstance(value := cfg.get(key), Mapping) else None
        for key in ("train", "data", "model", "optimizer", "scheduler")
    )
    if (train or {}).get("type") in _OUR_TRAINERS:  # Another trainer may read these in its own way.
        problems += [] if model is None else _walk(MODELS, model, "model")
        for name, entry in (data or {}).items():
            is_used = name == "train" or (name == "val" and cfg.evaluate) or (name == "test" and tests)
            is_overridden = any(key.startswith(f"data.{name}.") for key in cfg._cli_options)
            if isinstance(entry, Mapping) and (is_used or (is_overridden and name not in _STAGES and "type" in entry)):
                problems += _walk(DATASETS, entry, f"data.{name}")
            if isinstance(entry, Mapping) and name == "collate":
                problems += COLLATES.call_problems(entry, "data.collate")
            if isinstance(entry, Mapping) and name == "replay":
                problems += replay_problems(entry)
        problems += [] if optimizer is None else OPTIMIZERS.problems(optimizer, "optimizer", ["params"])
        if scheduler is not None:
            arguments = {key: scheduler[key] for key in scheduler if key != "total_steps"}
            problems += SCHEDULERS.problems(arguments, "scheduler", ["optimizer", "total_steps"])
    if isinstance(cfg.test, Mapping) and (tests or any(key.split(".")[0] == "test" for key in cfg._cli_options)):
        problems += TESTERS.problems(cfg.test, "test", ["cfg", "model"])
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
