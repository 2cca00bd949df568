"""WebDataset shards as an indexed dataset."""

import glob
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pimm.datasets.builder import DATASETS
from pimm.datasets.sources.fields import SampleBuilder
from pimm.datasets.sources.shard import Shard, index_shard, read_sample, sample_key
from pimm.datasets.sources.source import BlockShuffled, DamagedSampleError
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.progress import track

_MAX_NAMES = 10**6


class ShardPart(NamedTuple):
    """The samples of a shard that a dataset uses, and how they are built."""

    shard: Shard
    numbers: Sequence[int]
    builder: SampleBuilder


class ShardSource(BlockShuffled):
    """The reading that all datasets of tar shards share."""

    def set_shards(self, parts: Sequence[ShardPart]) -> None:
        self.parts = list(parts)
        self.set_parts([len(part.numbers) for part in self.parts])

    def read(self, index: int) -> Any:
        part, place = self.locate(index)
        shard, numbers, builder = self.parts[part]
        try:
            return builder(*read_sample(shard, numbers[place], builder.limits, builder.parts))
        except (OSError, ValueError) as error:
            raise DamagedSampleError(f"{self.sample_id(index)}: {error}") from error

    def sample_id(self, index: int) -> str:
        """`<shard>/<key>`, as Energon's `exclude` spells it."""
        part, place = self.locate(index)
        shard, numbers, _ = self.parts[part]
        return f"{shard.path}/{sample_key(shard, numbers[place])}"

    def fingerprint(self) -> Any:
        """The settings, with each shard as its path, size and time. Where its index lies does not matter."""
        parts = [(ascii((part.shard[:2], part.numbers)).encode(), part.builder) for part in self.parts]
        return {**vars(self), "parts": parts}


@DATASETS.register_module()
class WebDatasetShards(ShardSource):
    """Tar shards, each sample one read away. `shards` is a file, a folder, a brace or glob pattern, or a list of those.

    With `sample_type` and `field_map` it gives samples of that type; without, dicts of the decoded parts and `__key__`.
    `allow_pickle` decodes `pkl` and `pth` parts, which can run code.
    """

    def __init__(
        self,
        shards: Any,
        sample_type: Any = None,
        field_map: Any = None,
        allow_pickle: bool = False,
        limits: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        builder = SampleBuilder(sample_type, field_map, None, limits, allow_pickle)
        found = index_shards(find_files(shards, (".tar",), "shards"))
        self.set_shards([ShardPart(shard, range(shard.samples), builder) for shard in found])


def index_shards(paths: Sequence[str]) -> list[Shard]:
    """Each rank starts at another shard, so that ranks with one cache share the building of indexes."""
    first = len(paths) * comm.get_rank() // comm.get_world_size()
    turned = [index_shard(path) for path in track([*paths[first:], *paths[:first]], len(paths), "Indexing shards")]
    return turned[len(paths) - first :] + turned[: len(paths) - first]


def expand_braces(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        names = list(islice(braceexpand(pattern, escape=False), _MAX_NAMES + 1))
    except ValueError:  # Unbalanced, so the braces are part of the name.
        return [pattern]
    if len(names) > _MAX_NAMES:
        raise ConfigError(f"{pattern!r} stands for more than {_MAX_NAMES} names.")
    return names


def find_files(patterns: Any, extensions: tuple[str, ...], argument: str) -> list[str]:
    """Absolute paths, in the order given. A folder stands for the files in it that have one of `extensions`."""
    entries: Iterable[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike) or "://" in str(entry) or str(entry).startswith("pipe:"):
            raise ConfigError(f"{argument}={entry!r} must be a local path. Mount or download remote data first.")
        pattern = os.path.expanduser(entry)
        for name in [pattern] if os.path.exists(pattern) else expand_braces(pattern):
            if os.path.isdir(name):
                files = (file for file in os.listdir(name) if file.lower().endswith(extensions) and file[0] != ".")
                found = [os.path.join(name, file) for file in sorted(files)]
            else:
                found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
            if not found:
                raise ConfigError(f"{argument}: found no {' or '.join(extensions)} file at {os.path.abspath(name)}.")
            paths += map(os.path.abspath, found)
    if not paths:
        raise ConfigError(f"{argument}={patterns!r} names no file.")
    return paths
