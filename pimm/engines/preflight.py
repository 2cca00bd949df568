"""Finds mistakes before training starts: in the config's components, and in the list of hooks."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pimm
from pimm.datasets.builder import COLLATES, DATASETS, TRANSFORMS
from pimm.datasets.custom import CustomFeed
from pimm.datasets.replay.settings import replay_problems
from pimm.engines.calls import overrides
from pimm.engines.hooks.builder import HOOKS, constructor_cfg
from pimm.engines.hooks.default import HookBase
from pimm.models.builder import LOSSES, MODELS
from pimm.utils.arguments import is_builtin, own_code
from pimm.utils.errors import ConfigError
from pimm.utils.optimizer import OPTIMIZERS
from pimm.utils.registry import Registry
from pimm.utils.scheduler import SCHEDULERS

logger = logging.getLogger("pimm")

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
    if (train or {}).get("type") in ("DefaultTrainer", "Trainer"):  # Another trainer may read these in its own way.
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
        problems += pimm.TESTERS.problems(cfg.test, "test", ["cfg", "model"])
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
    for hook in foreign if cfg.gradient_accumulation_steps > 1 else ():
        words = own_code(type(hook))
        if overrides(hook, "before_step") and "input_dict" in words and "micro_batches" not in words:
            logger.warning(
                f"{type(hook).__name__} uses comm_info['input_dict'], which is only the first of a step's "
                f"{cfg.gradient_accumulation_steps} batches. All are in comm_info['micro_batches']."
            )
    if not saves and not any("save" in own_code(type(hook)) for hook in foreign):
        logger.warning("No hook saves checkpoints. Add dict(type='CheckpointSaver') to hooks.")
    evaluates = any(hook.evaluates for hook in hooks) or any("val_loader" in own_code(type(hook)) for hook in foreign)
    if cfg.evaluate and cfg.data.get("val") and not evaluates:
        logger.warning("data.val is set, and no hook evaluates it. Add an evaluator to hooks, or set evaluate=False.")


def check_subclass(trainer: Any) -> None:
    """Find the settings and hooks that a trainer's own `run_step` or loader would pass by."""
    cfg, words = trainer.cfg, own_code(type(trainer))
    if not is_builtin(type(trainer).run_step) and not words & {"run_step", "stepper"}:
        name = f"{type(trainer).__name__}.run_step"
        if cfg.gradient_accumulation_steps > 1 and "micro_batches" not in words:
            raise ConfigError(
                f"gradient_accumulation_steps={cfg.gradient_accumulation_steps}: {name} is called once for all of a "
                "step's batches, and reads only the first. Loop over comm_info['micro_batches'] in it."
            )
        if (calls := trainer.calls.phases["after_backward"]) and "after_backward" not in words:
            logger.warning(f"{name} does not call self.after_backward(), so {calls[0].label} never runs.")
    stages = {"mix_prob": cfg.mix_prob, **{f"data.{stage}": cfg.data.get(stage) for stage in _STAGES}}
    for key in (key for key, value in stages.items() if value and isinstance(trainer.feed, CustomFeed)):
        if not words & {key.rpartition(".")[2], "build_train_loader"}:
            logger.warning(f"{key} has no effect on the loader that {type(trainer).__name__} builds.")
