"""Applies the dotted keys of `--options` to a config's values."""

from collections.abc import Mapping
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
    part = parts[0]
    rest = parts[1:]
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
    labels = [labels_of(item) for item in items]
    indices = [index for index, names in enumerate(labels) if part in names]
    if not indices:
        hint = suggest(part, [label for names in labels for label in names])
        raise ConfigError(f"{where} has no entry of type {part!r}.{hint}")
    return indices


def labels_of(item: Any) -> list[str]:
    """The words by which an option may address an entry of a list: its type, and its name."""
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
