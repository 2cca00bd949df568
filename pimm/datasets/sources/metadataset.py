"""Flattens an Energon metadataset into the datasets that it blends."""

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pimm.utils.errors import ConfigError, suggest
from pimm.utils.fs import AnyPath, join
from pimm.utils.text import decode_text

_BLENDS = ("blend", "datasets", "blend_epochized")  # "datasets" is the first version's word for "blend".
_SETTINGS = ("split_part", "dataset_config", "split_config")
_WITHOUT_EFFECT = ("subflavor", "subflavors", "shuffle_over_epochs_multiplier")  # They steer Energon's own loader.
_KEYS = ("path", "subset", "weight", "repetitions", *_BLENDS, *_SETTINGS, *_WITHOUT_EFFECT)


@dataclass(frozen=True)
class Leaf:
    """One prepared dataset. `subsets` are ranges to take of it, one after another."""

    path: AnyPath
    split_part: str
    dataset_config: str = "dataset.yaml"
    split_config: str = "split.yaml"
    weight: float | None = None
    repetitions: float | None = None
    subsets: tuple[Any, ...] = ()


def read_mapping(path: AnyPath) -> dict[str, Any]:
    """A YAML or JSON file that holds a mapping. No tag in it can run code."""
    import yaml

    try:
        text = decode_text(path.read_bytes())
        content = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a mapping of keys to values.")
    return content


def entry_of(mapping: Mapping[str, Any], key: str, kind: Any, file: AnyPath) -> Any:
    """`mapping[key]`, which must be there and of this `kind`."""
    if key not in mapping:
        raise ConfigError(f"{file} has no {key!r}. It has: {', '.join(map(str, mapping)) or 'nothing'}.")
    if not isinstance(mapping[key], kind):
        raise ConfigError(f"{file}: {key} cannot be a {type(mapping[key]).__name__}.")
    return mapping[key]


def find_leaves(start: Leaf, parents: tuple[AnyPath, ...] = ()) -> list[Leaf]:
    """The datasets under `start.path`, a dataset's folder or a metadataset's file, with their overall weights."""
    file = start.path
    if file.is_dir():
        return [start]
    if file.resolve() in parents:
        raise ConfigError(f"the metadataset {file} includes itself.")
    if file.suffix.lower() in (".jsonl", ".tar"):
        raise ConfigError(f"{file} is no Energon dataset. Read it with JsonConversations or WebDatasetShards.")
    content = read_mapping(file)
    if content.get("__class__") not in ("Metadataset", "MetadatasetV2"):
        raise ConfigError(f"{file} must have __class__: MetadatasetV2, or be a folder that holds .nv-meta.")
    node = entry_of(entry_of(content, "splits", dict, file), start.split_part, dict, file)
    return _walk(node, start, file, (*parents, file.resolve()))


def _walk(node: Any, leaf: Leaf, file: AnyPath, parents: tuple[AnyPath, ...]) -> list[Leaf]:
    if not isinstance(node, dict):
        raise ConfigError(f"{file}: each entry of a blend must be a mapping with a path.")
    if unknown := [key for key in node if key not in _KEYS]:
        raise ConfigError(f"{file}: {unknown[0]!r} is not supported.{suggest(str(unknown[0]), _KEYS)}")
    leaf = replace(leaf, **{key: entry_of(node, key, str, file) for key in _SETTINGS if node.get(key) is not None})
    if node.get("subset") is not None:
        bounds = entry_of(entry_of(node, "subset", dict, file), "range", list, file)
        leaf = replace(leaf, subsets=(bounds, *leaf.subsets))
    kind = next((key for key in _BLENDS if key in node), None)
    if kind is None:
        return find_leaves(replace(leaf, path=join(file.parent, entry_of(node, "path", str, file))), parents)
    return _walk_blend(node, kind, leaf, file, parents)


def _check_blend(entries: list[Any], name: str, leaf: Leaf, file: AnyPath) -> None:
    """`name` is what the blend goes by: "weight" or "repetitions"."""
    other = "weight" if name == "repetitions" else "repetitions"
    keys = {key for entry in entries if isinstance(entry, dict) for key in entry}
    if getattr(leaf, other) is not None or other in keys:
        raise ConfigError(f"{file} mixes weights with repetitions. Use blend or blend_epochized throughout.")
    if keys.intersection(_BLENDS):
        raise ConfigError(f"{file}: a blend within a blend needs a file of its own, named by path.")


def _walk_blend(node: dict[str, Any], kind: str, leaf: Leaf, file: AnyPath, parents: tuple[AnyPath, ...]) -> list[Leaf]:
    """The leaves of the blend `node[kind]`. Weights are normalised at each level, and repetitions multiply."""
    name = "repetitions" if kind == "blend_epochized" else "weight"
    entries = entry_of(node, kind, list, file)
    _check_blend(entries, name, leaf, file)
    shares = [_share(entry, name, file) for entry in entries]
    if not any(shares):
        raise ConfigError(f"{file}: {kind} needs an entry whose {name} is above 0.")
    outer = getattr(leaf, name)
    scale = 1 if outer is None else outer
    if name == "weight":
        scale /= sum(shares)
    leaves = []
    for entry, share in zip(entries, shares, strict=True):
        setting: dict[str, Any] = {name: scale * share}
        leaves += _walk(entry, replace(leaf, **setting), file, parents)
    return leaves


def _share(entry: Any, name: str, file: AnyPath) -> float:
    value = entry.get(name, 1) if isinstance(entry, dict) else 1
    try:
        if 0 <= (share := float(value)) < math.inf:  # YAML reads 1e-3 as text.
            return share
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"{file}: {name}={reprlib.repr(value)} must be a number of at least 0.")


def take_subsets(subsets: tuple[Any, ...], size: int) -> range:
    """What remains of `size` samples after each range: `[100, 200]`, `[100, end]` or `[0%, 50%]`."""
    kept = range(size)
    for bounds in subsets:
        try:
            start, stop = (_bound(value, len(kept)) for value in bounds)
        except (AttributeError, ValueError, OverflowError):
            start = stop = -1
        if not 0 <= start <= stop <= len(kept):
            raise ConfigError(f"a subset's range must read like [0, 100] or [0%, 50%], within {len(kept)} samples.")
        kept = kept[start:stop]
    return kept


def _bound(value: Any, size: int) -> int:
    if isinstance(value, int):
        return value
    if value.strip() == "end":
        return size
    percent = float(value[: value.index("%")])
    return int(size * (percent / 100))
