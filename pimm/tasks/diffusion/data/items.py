"""Finds videos or images, each with its caption: in a folder, in a list or in tar shards."""

import io
import json
import logging
import os
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

from pimm.datasets.sources.decoding import Limits
from pimm.datasets.sources.files import find_files, with_compressions
from pimm.datasets.sources.shard import Shard, read_sample, sample_key, sample_spans
from pimm.datasets.sources.shards import index_shards
from pimm.tasks.diffusion.data.listings import CAPTION_KEYS, LIST_SUFFIXES, read_listing
from pimm.utils import fs
from pimm.utils.errors import ConfigError, some
from pimm.utils.text import decode_text

logger = logging.getLogger("pimm")

_SHARD_SUFFIXES = (*with_compressions(".tar"), ".tgz")
_METADATA = ("metadata.csv", "metadata.jsonl")  # As in the folders that Hugging Face's `datasets` reads.
_FETCHED_AHEAD = 2**22  # Bytes: an image or a short clip, and of a long video little more than its header.


class Kind(NamedTuple):
    """`name` is "video" or "image", and `suffixes` are those of its files."""

    name: str
    suffixes: tuple[str, ...]


class LooseFile(NamedTuple):
    """A file of its own, whose caption is `text` or lies in `text_file`."""

    name: str
    text: str | None = None
    text_file: str | None = None

    def stamp(self) -> Any:
        return fs.file_stamp(self.name)

    def open(self) -> BinaryIO:
        return fs.open_file(self.name)

    def caption(self) -> str | None:
        if self.text_file is None:
            return self.text
        with fs.open_file(self.text_file) as file:
            return _text_of(file.read(), self.text_file)

    def remote_spans(self) -> list[fs.Span]:
        return [fs.Span(url, 0, _FETCHED_AHEAD) for url in (self.name, self.text_file) if url and fs.is_url(url)]


class ShardMember(NamedTuple):
    """A sample of a tar shard. Its caption is its `txt` part, or under one of `caption_keys` in its `json` part."""

    shard: Shard
    number: int
    kind: Kind
    caption_keys: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.shard.path}/{sample_key(self.shard, self.number)}"

    def stamp(self) -> Any:
        return self.shard.stamp, self.number

    def open(self) -> BinaryIO:
        parts = read_sample(self.shard, self.number, Limits())[1]
        for part, data in parts.items():
            if f".{part}".endswith(self.kind.suffixes):
                return io.BytesIO(data)
        raise ValueError(f"{self.name} has no {self.kind.name}. Its parts are {', '.join(parts)}.")

    def caption(self) -> str | None:
        parts = read_sample(self.shard, self.number, Limits(), ("txt", "json"))[1]
        if "txt" in parts:
            return _text_of(parts["txt"], "its txt part")
        record = json.loads(decode_text(parts.get("json", b"{}")))
        return next((record[key] for key in self.caption_keys if isinstance(record.get(key), str)), None)

    def remote_spans(self) -> list[fs.Span]:
        return sample_spans(self.shard, self.number)


Item = LooseFile | ShardMember


class _ShardMembers(Sequence[ShardMember]):
    def __init__(self, patterns: Any, kind: Kind, caption_keys: Sequence[str]) -> None:
        self.shards = index_shards(find_files(patterns, _SHARD_SUFFIXES, "path"))
        self.starts = list(accumulate((shard.samples for shard in self.shards), initial=0))
        self.kind, self.caption_keys = kind, caption_keys

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        place = bisect_right(self.starts, index) - 1
        return ShardMember(self.shards[place], index - self.starts[place], self.kind, self.caption_keys)


def find_items(path: Any, kind: Kind, file_key: str | None = None, caption_key: str | None = None) -> Sequence[Item]:
    """`path` is a folder, one file, a list of files with captions, or shards. A folder's files come sorted."""
    caption_keys = [caption_key] if caption_key else CAPTION_KEYS
    if isinstance(path, list | tuple) or str(path).lower().endswith(_SHARD_SUFFIXES):
        return _ShardMembers(path, kind, caption_keys)
    root = fs.as_path(fs.absolute(path))
    if root.is_dir():
        files = [name for name in fs.list_files(root, recursive=True) if "/." not in name[len(str(root)) :]]
    elif root.suffix.lower() in LIST_SUFFIXES:
        return _listed(str(root), file_key, caption_key)
    elif root.suffix.lower() in kind.suffixes and root.is_file():
        files = [str(root), *filter(fs.file_stamp, [f"{os.path.splitext(str(root))[0]}.txt"])]
    else:
        raise ConfigError(f"path={str(path)!r} is not a folder, a list or a shard (looked at {root}).")
    media = [name for name in files if name.lower().endswith(kind.suffixes)]
    if not media and (shards := [name for name in files if name.lower().endswith(_SHARD_SUFFIXES)]):
        return _ShardMembers(shards, kind, caption_keys)
    if not media:
        raise ConfigError(f"path={str(path)!r} holds no {kind.name} file ({' '.join(kind.suffixes)}).")
    texts = {_stem(name): name for name in files if name.lower().endswith(".txt")}
    items = [LooseFile(name, text_file=texts.get(_stem(name))) for name in media]
    listing = next((str(root / name) for name in _METADATA if str(root / name) in files), None)
    if listing and not any(item.text_file for item in items):
        items = _listed(listing, file_key, caption_key)
        if unlisted := sorted(set(media) - {item.name for item in items}):
            logger.warning(f"{len(unlisted)} files are not in {listing} and are left out: {some(unlisted)}.")
    elif file_key or caption_key:
        raise ConfigError(f"file_key and caption_key name the columns of a list, and path={str(path)!r} is none.")
    else:
        _report_unused(files, media, texts, kind)
    return items


def _listed(path: str, file_key: str | None, caption_key: str | None) -> list[LooseFile]:
    """Only the first few are looked up, since a list may name millions. They show whether the paths lead anywhere."""
    items = [LooseFile(name, text) for name, text in read_listing(path, file_key, caption_key)]
    if not items:
        raise ConfigError(f"{path} lists no file.")
    if not any(item.stamp() for item in items[:10]):
        raise ConfigError(f"{path} lists {items[0].name}, which does not exist. Paths start at the list's folder.")
    return items


def _report_unused(files: list[str], media: list[str], texts: dict[str, str], kind: Kind) -> None:
    if lonely := sorted(texts.keys() - set(map(_stem, media))):
        logger.warning(
            f"{len(lonely)} of the .txt files have no {kind.name} and are left out, such as {texts[lonely[0]]}."
        )
    if others := sorted(set(files) - set(media) - set(texts.values())):
        logger.info(f"{len(others)} files are no {kind.name}s by their names, and are left out: {some(others)}.")


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])  # macOS and Linux spell an accent in different ways.


def _text_of(data: bytes, name: str) -> str:
    text = decode_text(data, name)
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text
