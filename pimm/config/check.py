"""Checks the runtime keys of a config: types, ranges and combinations."""

from collections.abc import Mapping
from typing import Any

from pimm.config.config import leaves, plain
from pimm.config.dump import Unwritten
from pimm.config.runtime import KEYS, NESTED_KEYS, REQUIRED
from pimm.utils.errors import ConfigError, closest, suggest


def config_problems(cfg: Any, complete: bool = True) -> list[str]:
    """One sentence for each thing that is wrong. A config that need not be `complete` may lack the required keys."""
    values = plain(cfg)
    missing = [name for name in REQUIRED if name not in values]
    if isinstance(values.get("data"), Mapping) and "train" not in values["data"]:
        missing.append("data.train")
    problems = [f"The config has no {name!r}, which is required." for name in missing if complete]
    for name, key in (KEYS | NESTED_KEYS).items():
        parent, _, leaf = name.rpartition(".")
        node = values.get(parent) if parent else values
        if isinstance(node, Mapping) and leaf in node and not key.kind.accepts(node[leaf]):
            shown = "" if name == "wandb_key" else f"={node[leaf]!r}"
            problems.append(f"{name}{shown} must be {key.kind.text}.")
    for parent in ("parallel", "watchdog", "custom_imports"):
        known = [name.partition(".")[2] for name in NESTED_KEYS if name.startswith(f"{parent}.")]
        given = values[parent] if isinstance(values.get(parent), Mapping) else ()
        problems += [f"{parent}: unknown key {key!r}.{suggest(str(key), known)}" for key in given if key not in known]
    for path, value in leaves({name: values[name] for name in KEYS if name in values}):
        if any(isinstance(item, Unwritten) for item in (value if isinstance(value, list | tuple) else [value])):
            problems.append(f"{path} could not be written to this file. Set it again, or use the original config.")
    return problems or _combination_problems(values)


def _combination_problems(values: Mapping[str, Any]) -> list[str]:
    problems = []
    epoch, rounds = values["epoch"], values["eval_epoch"]
    if rounds is not None and rounds < epoch and epoch % rounds and values["max_iter"] is None:
        problems.append(
            f"eval_epoch={rounds}, the number of rounds, must divide epoch={epoch}. None is one round a pass."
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


def check_config(cfg: Any, complete: bool = True) -> None:
    """Raise a `ConfigError` that lists every problem."""
    if problems := config_problems(cfg, complete):
        raise ConfigError("\n".join(problems))


def near_misses(values: Mapping[str, Any], read: set[str]) -> list[str]:
    """A warning for each name that looks like a runtime key, is none, and is not among those `read`."""
    data = values.get("data")
    candidates = [("", name, list(KEYS)) for name in values]
    if isinstance(data, Mapping):
        known = [name.removeprefix("data.") for name in NESTED_KEYS if name.startswith("data.")]
        candidates += [
            ("data.", name, known) for name in data if not (isinstance(data[name], Mapping) and "type" in data[name])
        ]
    return [
        f"The config sets {prefix + name!r}, which nothing reads. Did you mean {prefix + meant!r}?"
        for prefix, name, known in candidates
        if isinstance(name, str) and name not in known and name not in read
        if (meant := closest(name, known, cutoff=0.82))
    ]
