"""Applies dotted overrides, and refuses those that would change nothing."""

from collections.abc import Collection, Mapping
from typing import Any

from pimm.config.config import plain
from pimm.config.runtime import KEYS, NESTED_KEYS
from pimm.utils.errors import ConfigError, suggest

# Dicts without a `type` whose keys are checked where they are used.
_OPEN = ("data.packing", "data.replay", "data.replay.augment", "compile", "param_dicts", "scheduler")


def apply_override(values: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in `values`. With a leading `+` it need not exist."""
    parts = key.removeprefix("+").split(".")
    try:
        _set(values, [], parts, value, may_add=key.startswith("+"))
    except ConfigError as error:
        raise ConfigError(f"--options {key}: {error}") from None


def _set(node: Any, path: list[str], parts: list[str], value: Any, may_add: bool) -> Any:
    """`node` with the value set. Tuples are rebuilt, so the caller stores what comes back."""
    if not parts:
        return plain(value)
    part, rest = parts[0], parts[1:]
    if isinstance(node, list | tuple):
        items = list(node)
        for index in _indices(items, part, ".".join(path)):
            items[index] = _set(items[index], [*path, str(index)], rest, value, may_add)
        return type(node)(items)
    if node is None or (path == ["compile"] and isinstance(node, bool)):
        node = {}
    if not isinstance(node, dict):
        raise ConfigError(f"{'.'.join(path)} is {node!r}, which has no key {part!r}.")
    key = next((key for key in node if str(key) == part), part)
    if key not in node and not may_add:
        _check_new_key(node, path, part, bool(rest))
    node[key] = _set(node.get(key), [*path, part], rest, value, may_add)
    return node


def _indices(items: list[Any], part: str, where: str) -> list[int]:
    if part.removeprefix("-").isdecimal():
        if not -len(items) <= int(part) < len(items):
            raise ConfigError(f"{where} has {len(items)} entries, so there is no index {part}.")
        return [int(part) % len(items)]
    labels = [_labels(item) for item in items]
    indices = [index for index, own in enumerate(labels) if part in own]
    if not indices:
        hint = suggest(part, [label for own in labels for label in own])
        raise ConfigError(f"{where} has no entry of type {part!r}.{hint}")
    return indices


def _labels(item: Any) -> list[str]:
    if not isinstance(item, Mapping) or "type" not in item:
        return []
    kind = getattr(item["type"], "__name__", str(item["type"])).rpartition(".")[2]
    return [kind, item["name"]] if isinstance(item.get("name"), str) else [kind]


def _check_new_key(node: dict[Any, Any], path: list[str], part: str, descends: bool) -> None:
    where = ".".join(path)
    if not descends and ("type" in node or where in _OPEN or path[:1] == ["param_dicts"]):
        return  # An argument, which is checked against its target's signature.
    known = [name.rpartition(".")[2] for name in (*KEYS, *NESTED_KEYS) if name.rpartition(".")[0] == where]
    if part not in known and not (where == "data.replay" and part == "augment"):
        hint = suggest(part, [*map(str, node), *known])
        raise ConfigError(f"{where or 'the config'} has no key {part!r}.{hint} To add a new key, write +key=value.")


def check_rate_override(values: Mapping[str, Any], keys: Collection[str]) -> None:
    """`OneCycleLR` replaces the optimizer's rates, so overriding only those would do nothing."""
    if "OneCycleLR" not in _labels(values.get("scheduler")):
        return
    if any(key == "scheduler" or key.startswith("scheduler.max_lr") for key in keys):
        return
    for key in keys:
        if key == "optimizer.lr" or (key.startswith("param_dicts.") and key.endswith((".lr", ".lr_scale"))):
            raise ConfigError(f"--options {key}: OneCycleLR ignores this rate. Set scheduler.max_lr instead, or too.")


def idle_overrides(values: Mapping[str, Any], keys: Collection[str], read: Collection[str]) -> list[str]:
    """A warning for each override that seems to change nothing. `read` holds the names that files and modules use."""
    reasons = {
        key: "nothing seems to read it. Override the key that it was meant for" for key in keys if "." not in key
    }
    reasons = {key: reason for key, reason in reasons.items() if key not in KEYS and key not in read}
    if values.get("max_iter") is not None and "epoch" not in read:
        reasons["epoch"] = f"max_iter={values['max_iter']} sets the length of the run"
    if not values.get("enable_amp"):
        reasons["amp_dtype"] = "enable_amp is False"
    reasons["scheduler.total_steps"] = "the trainer sets it to the length of the run, where that is known"
    return [f"--options {key} has no effect: {reason}." for key, reason in reasons.items() if key in keys]
