"""Finds the mistakes in a config's components, without building any."""

from collections.abc import Iterator, Mapping
from typing import Any

from pimm.config import Config
from pimm.config.runtime import KEYS
from pimm.datasets.builder import COLLATES, DATASETS, TRANSFORMS
from pimm.datasets.replay.settings import replay_problems
from pimm.engines.hooks.builder import HOOKS, constructor_cfg
from pimm.engines.hooks.default import HookBase
from pimm.engines.test import TESTERS
from pimm.engines.train import TRAINERS
from pimm.models.builder import LOSSES, MODELS
from pimm.optim.optimizers import optimizer_problems
from pimm.optim.schedulers import scheduler_problems
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError
from pimm.utils.registry import Registry

_STAGES = ("collate", "packing", "replay")
# Arguments of pimm's own classes that hold further components.
_NESTED = {"transform": TRANSFORMS, "datasets": DATASETS, "backbone": MODELS, "criteria": LOSSES}


def component_problems(cfg: Config, tests: bool = False) -> list[str]:
    """Unknown types and arguments. `tests` includes what `pimm test` would build."""
    problems: list[str] = []
    if _names_builtin(TRAINERS, cfg.train):  # Another trainer may read these in its own way.
        problems += _model_problems(cfg)
        problems += _data_problems(cfg, tests)
        problems += _optimization_problems(cfg)
    if _is_given(cfg, "test") and (tests or _is_overridden(cfg, "test")):
        problems += TESTERS.problems(cfg.test, "test", ["cfg", "model"])
    problems += _hook_problems(cfg)
    return problems


def _is_given(cfg: Config, key: str) -> bool:
    """A key that is missing, or of the wrong kind, is for `config_problems` to report."""
    return cfg.get(key) is not None and KEYS[key].kind.accepts(cfg[key])


def _is_overridden(cfg: Config, key: str) -> bool:
    return any(f"{option}.".startswith(f"{key}.") for option in cfg._cli_options)


def _model_problems(cfg: Config) -> Iterator[str]:
    if _is_given(cfg, "model"):
        yield from _nested_problems(MODELS, cfg.model, "model")


def _data_problems(cfg: Config, tests: bool) -> Iterator[str]:
    if not _is_given(cfg, "data"):
        return
    is_used = {"train": True, "val": cfg.evaluate, "test": tests}
    for name, entry in cfg.data.items():
        if not isinstance(entry, Mapping):
            continue
        is_dataset = name not in _STAGES and "type" in entry
        if name == "collate":
            yield from COLLATES.call_problems(entry, "data.collate")
        elif name == "replay":
            yield from replay_problems(entry)
        elif is_used.get(name) or (is_dataset and _is_overridden(cfg, f"data.{name}")):
            yield from _nested_problems(DATASETS, entry, f"data.{name}")


def _optimization_problems(cfg: Config) -> Iterator[str]:
    if _is_given(cfg, "optimizer"):
        yield from optimizer_problems(cfg.optimizer)
    if _is_given(cfg, "scheduler"):
        yield from scheduler_problems(cfg.scheduler)


def _hook_problems(cfg: Config) -> Iterator[str]:
    if not _is_given(cfg, "hooks"):
        return
    for index, entry in enumerate(cfg.hooks):
        if not isinstance(entry, HookBase):
            yield from HOOKS.problems(constructor_cfg(entry), f"hooks[{index}]")


def _nested_problems(registry: Registry, entry: Mapping[str, Any], where: str) -> Iterator[str]:
    yield from registry.problems(entry, where)
    if not _names_builtin(registry, entry):
        return
    for key, inner_registry in _NESTED.items():
        value = entry.get(key)
        children = {f"{where}.{key}": value}
        if isinstance(value, list | tuple):
            children = {f"{where}.{key}[{index}]": child for index, child in enumerate(value)}
        for place, child in children.items():
            if isinstance(child, Mapping):
                yield from _nested_problems(inner_registry, child, place)


def _names_builtin(registry: Registry, entry: object) -> bool:
    try:
        return isinstance(entry, Mapping) and is_builtin(registry.resolve(entry.get("type")))
    except ConfigError:
        return False
