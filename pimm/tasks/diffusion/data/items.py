"""A video or an image with its caption: a file of its own, or a sample of a tar shard."""

import io
import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

from pimm.datasets.sources.decoding import IMAGE_EXTENSIONS, Limits
from pimm.datasets.sources.files import find_files, with_compressions
from pimm.datasets.sources.shard import Shard, read_sample, sample_key, sample_spans
from pimm.datasets.sources.shards import index_shards
from pimm.tasks.diffusion.data.listings import caption_in
from pimm.utils import fs
from pimm.utils.errors import BadFileError
from pimm.utils.text import decode_text

SHARD_SUFFIXES = (*with_compressions(".tar"), ".tgz")
_VIDEO_SUFFIXES = ".3gp .asf .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv .y4m"
_FETCHED_AHEAD = 2**22  # Bytes: an image or a short clip, and of a long video little more than its header.


class Kind(NamedTuple):
    """What a dataset reads. `name` is its samples' key. `still_suffixes` are the images' among `suffixes`."""

    name: str
    suffixes: tuple[str, ...]
    still_suffixes: tuple[str, ...] = ()

    def is_still(self, file: str) -> bool:
        return self.name == "image" or file.lower().endswith(self.still_suffixes)


IMAGES = Kind("image", tuple(f".{extension}" for extension in sorted(IMAGE_EXTENSIONS)))
VIDEOS = Kind("video", tuple(_VIDEO_SUFFIXES.split()))
_STILLS = tuple(suffix for suffix in IMAGES.suffixes if suffix not in VIDEOS.suffixes)
VIDEOS_AND_IMAGES = Kind("video", VIDEOS.suffixes + _STILLS, _STILLS)


class LooseFile(NamedTuple):
    """A file of its own. Its caption is `text`, or else lies in `text_file`, where `text` came from if it is set."""

    name: str
    text: str | None = None
    text_file: str | None = None

    def stamp(self) -> object:
        return fs.file_stamp(self.name)

    def open(self) -> BinaryIO:
        return fs.open_file(self.name)

    @contextmanager
    def open_unless_local(self) -> Iterator[BinaryIO | None]:
        """FFmpeg reads a local file faster by its path."""
        if not fs.is_url(self.name):
            yield None
            return
        if self.stamp() is None:
            raise BadFileError(f"{self.name} does not exist.", self.name)
        with self.open() as file:
            yield file

    def caption(self) -> str | None:
        if self.text is not None or self.text_file is None:
            return self.text
        with fs.open_file(self.text_file) as file:
            return _text_of(file.read(), self.text_file)

    def source_files(self) -> list[str]:
        return [self.name] if self.text_file is None else [self.name, self.text_file]

    def remote_spans(self) -> list[fs.Span]:
        needed = self.source_files() if self.text is None else [self.name]
        return [fs.Span(url, 0, _FETCHED_AHEAD) for url in needed if fs.is_url(url)]


class ShardMember(NamedTuple):
    """A sample of a tar shard. Its caption is its `txt` part, or is in its `json` part."""

    shard: Shard
    number: int
    kind: Kind
    caption_key: str | None

    @property
    def name(self) -> str:
        return f"{self.shard.path}/{sample_key(self.shard, self.number)}"

    @property
    def text_file(self) -> None:
        return None

    def stamp(self) -> object:
        return self.shard.stamp, self.number

    def open(self) -> BinaryIO:
        _, parts = read_sample(self.shard, self.number, Limits())
        for part, data in parts.items():
            suffix = f".{part}"
            if suffix.endswith(self.kind.suffixes) and not suffix.endswith(self.kind.still_suffixes):
                return io.BytesIO(data)
        raise BadFileError(f"{self.name} has no {self.kind.name}. Its parts are {', '.join(parts)}.", self.name)

    def open_unless_local(self) -> BinaryIO:
        return self.open()

    def caption(self) -> str | None:
        _, parts = read_sample(self.shard, self.number, Limits(), ("txt", "json"))
        if "txt" in parts:
            return _text_of(parts["txt"], "its txt part")
        record = json.loads(decode_text(parts.get("json", b"{}")))
        return caption_in(record, self.caption_key) if isinstance(record, Mapping) else None

    def remote_spans(self) -> list[fs.Span]:
        return sample_spans(self.shard, self.number)


Item = LooseFile | ShardMember


class ShardMembers(Sequence[ShardMember]):
    """The samples of the shards that `patterns` name, each made when it is asked for."""

    def __init__(self, patterns: Any, kind: Kind, caption_key: str | None) -> None:
        self.shards = index_shards(find_files(patterns, SHARD_SUFFIXES, "path"))
        self.starts = list(accumulate((shard.samples for shard in self.shards), initial=0))
        self.kind = kind
        self.caption_key = caption_key

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        place = bisect_right(self.starts, index) - 1
        return ShardMember(self.shards[place], index - self.starts[place], self.kind, self.caption_key)


def _text_of(data: bytes, name: str) -> str:
    text = decode_text(data, name)
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text
