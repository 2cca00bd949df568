"""Datasets and metadatasets prepared for Megatron-Energon, read without it."""

import logging
import os
import runpy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pimm.datasets.builder import DATASETS, SAMPLE_TYPES
from pimm.datasets.sources.fields import SampleBuilder
from pimm.datasets.sources.files import cached_copy, expand_braces
from pimm.datasets.sources.local_order import blend_draws
from pimm.datasets.sources.metadataset import Leaf, entry_of, find_leaves, read_mapping, take_subsets
from pimm.datasets.sources.shard import Shard, sample_key
from pimm.datasets.sources.shards import ShardPart, ShardSource, index_shards
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, absolute, as_path, is_url, join, list_files

logger = logging.getLogger("pimm")


@DATASETS.register_module()
class EnergonDataset(ShardSource):
    """A dataset or metadataset that was prepared for Megatron-Energon.

    Training draws from a blend by its weights. By index, as in validation, its datasets come one after another. It also
    takes `encoder`, `transform`, `shuffle_block` and `shuffle_window`, as `WebDatasetShards` does.

    Args:
        path: A folder with `.nv-meta`, or a metadataset's YAML file.
        split: The part of `split.yaml` or of the metadataset to read.
        sample_type: The class of the samples, for a type that pimm lacks. Without it those are dicts of their fields.
        trust_code: Whether to run a dataset's `sample_loader` file.
        allow_pickle: Whether to decode `pkl` and `pth` parts, which can run code.
        limits: A dict that changes the limits on a member's and an image's size.
    """

    def __init__(
        self,
        path: str,
        split: str = "train",
        sample_type: str | type | None = None,
        trust_code: bool = False,
        allow_pickle: bool = False,
        limits: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        leaves = find_leaves(Leaf(as_path(path).absolute(), split))
        sources = []
        for leaf in leaves:
            if not (leaf.path / ".nv-meta").is_dir():
                raise ConfigError(f"{leaf.path} has no .nv-meta. Run `energon prepare`, or use WebDatasetShards.")
            builder = _builder(leaf, sample_type, trust_code, limits=limits, allow_pickle=allow_pickle)
            sources.append(_parts(leaf, builder))
        self.set_shards([part for parts in sources for part in parts])
        self.sizes = [sum(len(part.numbers) for part in parts) for parts in sources]
        if leaves[0].weight is not None:
            self.draws = blend_draws(self.sizes, [leaf.weight or 0 for leaf in leaves])
        else:
            repetitions = [1 if leaf.repetitions is None else leaf.repetitions for leaf in leaves]
            self.draws = [int(size * times) for size, times in zip(self.sizes, repetitions, strict=True)]

    def blend(self) -> tuple[list[int], list[int]]:
        return self.sizes, self.draws


def _builder(leaf: Leaf, sample_type: Any, trust_code: bool, **options: Any) -> SampleBuilder:
    file = leaf.path / ".nv-meta" / leaf.dataset_config
    config = read_mapping(file)
    named = entry_of(config, "sample_type", dict, file) if "sample_type" in config else config
    name = entry_of(named, "__class__", str, file).replace("Webdataset", "Sample")
    if name == "CrudeSample":
        return SampleBuilder(**options)
    sample_type = sample_type or SAMPLE_TYPES.get(name)
    if config.get("sample_loader") is None:
        field_map = entry_of(config, "field_map", dict, file)
        try:
            return SampleBuilder(sample_type, field_map, **options)
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
    script = file.parent / entry_of(config, "sample_loader", str, file)
    if not trust_code:
        raise ConfigError(f"{file} builds samples with the code in {script}. If you trust it, set trust_code=True.")
    return SampleBuilder(sample_type, loader=_ScriptLoader(str(script)), **options)


class _ScriptLoader:
    """The function that `file.py` or `file.py:name` means. It goes to workers as its path."""

    def __init__(self, target: str) -> None:
        file, _, name = target.partition(".py:")
        self.file = f"{file}.py" if name else target
        self.name = name or "sample_loader"
        if is_url(self.file) and (script := as_path(self.file)).is_file():
            self.file = cached_copy(self.file, "py", lambda copy: copy.write(script.read_bytes()))
        if not os.path.isfile(self.file) or self.name not in self._names():
            raise ConfigError(f"there is no function {self.name} in {self.file}.")

    def _names(self) -> dict[str, Any]:
        return _run_script(self.file, os.stat(self.file).st_mtime_ns)

    def __call__(self, parts: dict[str, Any]) -> Any:
        return self._names()[self.name](parts)


@cache
def _run_script(file: str, version: int) -> dict[str, Any]:
    return runpy.run_path(file)


def _info_file(leaf: Leaf) -> AnyPath:
    """Energon writes JSON, and its earlier releases wrote YAML."""
    as_json = leaf.path / ".nv-meta" / ".info.json"
    as_yaml = leaf.path / ".nv-meta" / ".info.yaml"
    if not as_json.exists() and as_yaml.exists():
        return as_yaml
    return as_json


def _parts(leaf: Leaf, builder: SampleBuilder) -> list[ShardPart]:
    info = _info_file(leaf)
    counts = entry_of(read_mapping(info), "shard_counts", dict, info)
    names, excluded = _split(leaf)
    with_exclusions = {name[:at] for name in excluded for at, character in enumerate(name) if character == "/"}
    if is_url(leaf.path):
        for folder in {join(leaf.path, name).parent for name in names}:
            list_files(folder)  # One request tells the sizes and versions of a thousand shards.
    shards = index_shards([absolute(join(leaf.path, name)) for name in names])
    totals = [_count(name, shard, counts, info) for name, shard in zip(names, shards, strict=True)]
    kept = take_subsets(leaf.subsets, sum(totals))
    parts = []
    start = 0
    for name, shard, total in zip(names, shards, totals, strict=True):
        numbers: Sequence[int] = range(total)[max(kept.start - start, 0) : max(kept.stop - start, 0)]
        if name in with_exclusions:
            numbers = [number for number in numbers if f"{name}/{sample_key(shard, number)}" not in excluded]
        parts.append(ShardPart(shard, numbers, builder))
        start += total
    return parts


def _split(leaf: Leaf) -> tuple[list[str], set[str]]:
    """The shards of the leaf's split, and the shards and samples that are excluded."""
    file = leaf.path / ".nv-meta" / leaf.split_config
    splits = read_mapping(file)
    listed = entry_of(entry_of(splits, "split_parts", dict, file), leaf.split_part, list, file)
    excluded = set(_names(entry_of(splits, "exclude", list, file), file)) if splits.get("exclude") else set()
    return [name for name in _names(listed, file) if name not in excluded], excluded


def _count(name: str, shard: Shard, counts: dict[str, Any], info: AnyPath) -> int:
    """What the shard holds now. It may differ from the metadata through damage, which reading will name."""
    if entry_of(counts, name, int, info) != shard.samples:
        logger.warning(f"{info} counts {counts[name]} samples in {name}, but it holds {shard.samples}. Those are used.")
    return shard.samples


def _names(patterns: list[Any], file: AnyPath) -> list[str]:
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f"{file}: shards must be listed by their paths.")
    return [name for pattern in patterns for name in expand_braces(pattern)]
