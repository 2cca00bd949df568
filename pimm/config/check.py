"""Checks the runtime keys of a config: types, ranges and combinations."""

from collections.abc import Iterator, Mapping
from typing import Any

from pimm.config.config import Config, leaves, plain
from pimm.config.dump import Unwritten
from pimm.config.runtime import KEYS, NESTED_KEYS, REQUIRED
from pimm.utils.errors import ConfigError, suggest


def check_config(cfg: Config, complete: bool = True) -> None:
    """Raise a `ConfigError` that lists every problem."""
    if problems := config_problems(cfg, complete):
        raise ConfigError("\n".join(problems))


def config_problems(cfg: Config, complete: bool = True) -> list[str]:
    """One sentence for each thing that is wrong. A config that need not be `complete` may lack the required keys."""
    values = plain(cfg)
    problems = list(_missing_keys(values)) if complete else []
    wrong_values = list(_wrong_values(values))
    problems += [*wrong_values, *_unknown_keys(values)]
    if not wrong_values:
        problems += _combination_problems(values)
    return problems


def unwritten_problems(cfg: Config) -> Iterator[str]:
    """A sentence for each value that a stored config lacks. Only training needs them all."""
    values = plain(cfg)
    for path, value in leaves({name: values[name] for name in KEYS if name in values}):
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Unwritten) for item in items):
            yield f"{path} could not be written to this file. Set it again, or use the original config."


def _missing_keys(values: Mapping[str, Any]) -> Iterator[str]:
    missing = [name for name in REQUIRED if name not in values]
    if isinstance(values.get("data"), Mapping) and "train" not in values["data"]:
        missing.append("data.train")
    for name in missing:
        yield f"The config has no {name!r}, which is required."


def _wrong_values(values: Mapping[str, Any]) -> Iterator[str]:
    for name, key in (KEYS | NESTED_KEYS).items():
        parent, _, leaf = name.rpartition(".")
        node = values.get(parent) if parent else values
        if isinstance(node, Mapping) and leaf in node and not key.kind.accepts(node[leaf]):
            shown = "" if name == "wandb_key" else f"={node[leaf]!r}"
            yield f"{name}{shown} must be {key.kind.text}."


def _unknown_keys(values: Mapping[str, Any]) -> Iterator[str]:
    for parent in ("parallel", "watchdog", "custom_imports"):
        if not isinstance(values.get(parent), Mapping):
            continue
        known = [name.partition(".")[2] for name in NESTED_KEYS if name.startswith(f"{parent}.")]
        for key in values[parent]:
            if key not in known:
                yield f"{parent}: unknown key {key!r}.{suggest(str(key), known)}"


def _combination_problems(values: Mapping[str, Any]) -> list[str]:
    problems = []
    epoch = values["epoch"]
    rounds = values["eval_epoch"]
    if rounds is not None and rounds < epoch and epoch % rounds and values["max_iter"] is None:
        problems.append(
            f"eval_epoch={rounds}, the number of rounds, must divide epoch={epoch}. None is one round an epoch."
        )
    if values["micro_batch_budget"] is not None and (values.get("data") or {}).get("replay") is not None:
        problems.append(
            f"micro_batch_budget={values['micro_batch_budget']} cuts between samples, and data.replay serves whole "
            "batches. Use gradient_accumulation_steps."
        )
    if values["resume"] and values["overwrite"]:
        problems.append(f"resume={values['resume']!r} and overwrite=True contradict each other. Choose one.")
    if values["resume"] and values["save_path"] is None and values["weight"] is None:
        problems.append(f"resume={values['resume']!r} needs save_path (the run's folder) or weight (a checkpoint).")
    if values["use_wandb"] != values["enable_wandb"]:
        problems.append("use_wandb and enable_wandb are synonyms, and differ here. Set one of them only.")
    return problems
