"""WebDataset shards as an indexed dataset."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pimm.datasets.builder import DATASETS
from pimm.datasets.sources.fields import SampleBuilder
from pimm.datasets.sources.files import Paths, find_files, with_compressions
from pimm.datasets.sources.shard import Shard, index_shard, read_sample, sample_key, sample_spans
from pimm.datasets.sources.source import BlockShuffled, unreadable
from pimm.utils import comm
from pimm.utils.fs import Span, is_url, remote
from pimm.utils.progress import track

_EXTENSIONS = (*with_compressions(".tar"), ".tgz")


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
            key, parts = read_sample(shard, numbers[place], builder.limits, builder.parts)
            sample = builder(key, parts)
            if self.encoder is not None and sum(map(len, parts.values())) > builder.limits.max_text_characters:
                builder.limits.check_text(sample)
            return sample
        except (OSError, ValueError) as error:
            raise unreadable(self.sample_id(index), error) from error

    def remote_spans(self, index: int) -> list[Span]:
        part, place = self.locate(index)
        shard, numbers, _ = self.parts[part]
        return sample_spans(shard, numbers[place])

    def sample_id(self, index: int) -> str:
        """`<shard>/<key>`, as Energon's `exclude` spells it."""
        part, place = self.locate(index)
        shard, numbers, _ = self.parts[part]
        return f"{shard.path}/{sample_key(shard, numbers[place])}"

    def source_files(self) -> list[str]:
        return [part.shard.path for part in self.parts]

    def fingerprint(self) -> Any:
        """The settings, with each shard as its path, size and time. Where its index lies does not matter."""
        parts = [(ascii((part.shard[:2], part.numbers)).encode(), part.builder) for part in self.parts]
        return {**vars(self), "parts": parts}


@DATASETS.register_module()
class WebDatasetShards(ShardSource):
    """Tar shards in WebDataset's form, each sample one read away.

    Args:
        shards: A file, a folder, a brace or glob pattern, or a list of those.
        sample_type: The class of the samples, such as "VQASample". Without it they are dicts.
        field_map: Where each field lies: a part ("jpg"), a place within one ("json[qa][0]"), the first of several that
            exists ("jpg,png"), or a list of those. Without it the fields are the decoded parts and `__key__`.
        allow_pickle: Whether to decode `pkl` and `pth` parts, which can run code.
        limits: A dict that changes the limits on a member's and an image's size.
        encoder: A `MultiModalTaskEncoder` or its arguments. It also joins the samples into batches.
        transform: A list of transforms for each sample, before it is encoded.
        shuffle_block: Runs of this many consecutive samples come in random order. 1 is a full shuffle.
        shuffle_window: Each stretch of this many samples is then shuffled.
    """

    def __init__(
        self,
        shards: Paths,
        sample_type: str | type | None = None,
        field_map: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
        limits: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        builder = SampleBuilder(sample_type, field_map, None, limits, allow_pickle)
        found = index_shards(find_files(shards, _EXTENSIONS, "shards"))
        self.set_shards([ShardPart(shard, range(shard.samples), builder) for shard in found])


def index_shards(paths: Sequence[str]) -> list[Shard]:
    """Each rank starts at another shard, so that ranks with one cache share the building of indexes."""
    first = len(paths) * comm.get_rank() // comm.get_world_size()
    in_turn = [*paths[first:], *paths[:first]]
    shards = remote.concurrently(index_shard, in_turn) if any(map(is_url, paths)) else map(index_shard, in_turn)
    turned = list(track(shards, len(paths), "Indexing shards"))
    return turned[len(paths) - first :] + turned[: len(paths) - first]
