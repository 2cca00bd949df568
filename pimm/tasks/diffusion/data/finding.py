"""Finds videos or images, each with its caption: in a folder, in a table or in tar shards."""

import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pimm.tasks.diffusion.data.items import IMAGES, SHARD_SUFFIXES, Item, Kind, LooseFile, ShardMembers
from pimm.tasks.diffusion.data.listings import LIST_SUFFIXES, caption_in, read_listing
from pimm.utils import fs
from pimm.utils.errors import ConfigError, some
from pimm.utils.text import decode_text

logger = logging.getLogger("pimm")

#: The endings of a file that holds one caption. Where there are several, the first counts.
CAPTION_SUFFIXES = (".txt", ".caption", ".captions", ".prompt", ".cap", ".text", ".tags")
_TABLE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.tsv")  # As in the folders of Hugging Face's `datasets`.


@dataclass(frozen=True)
class FileFinder:
    """Finds files of one `kind`. `file_key` and `caption_key` name a table's columns.

    `allows_no_captions` is False where a table without a column of captions must be a mistake.
    """

    kind: Kind
    file_key: str | None = None
    caption_key: str | None = None
    allows_no_captions: bool = True

    def find(self, path: Any) -> Sequence[Item]:
        """`path` is a folder, one file, a table or shards. A folder's files come sorted."""
        if isinstance(path, list | tuple) or str(path).lower().endswith(SHARD_SUFFIXES):
            return ShardMembers(path, self.kind, self.caption_key)
        root = fs.as_path(fs.absolute(path))
        if root.is_dir():
            return self._in_folder(str(root))
        if root.suffix.lower() in LIST_SUFFIXES:
            return [_with_caption_beside(item) for item in self._in_table(str(root))]
        if root.suffix.lower() in self.kind.suffixes and root.is_file():
            return [_with_caption_beside(LooseFile(str(root)))]
        raise ConfigError(f"path={str(path)!r} is not a folder, a list or a shard (looked at {root}).")

    def _in_table(self, table: str) -> list[LooseFile]:
        """Only the first few files are looked up, since a table may name millions. They show if its paths are right."""
        entries = read_listing(table, self.file_key, self.caption_key)
        if not entries:
            raise ConfigError(f"{table} lists no file.")
        if not any(fs.file_stamp(entry.name) for entry in entries[:10]):
            raise ConfigError(f"{table} lists {entries[0].name}, which does not exist. Paths start at its folder.")
        if entries[0].columns and not self.allows_no_captions:
            raise ConfigError(
                f"{table} has no column of captions, only {', '.join(entries[0].columns)}. Name one with caption_key, "
                "or give all files one caption='...'."
            )
        return [LooseFile(name, caption, None if caption is None else table) for name, caption, _ in entries]

    def _in_folder(self, folder: str) -> Sequence[Item]:
        files = [name for name in fs.list_files(folder, recursive=True) if "/." not in name[len(folder) :]]
        media = self._media_among(files)
        if not media:
            if shards := [name for name in files if name.lower().endswith(SHARD_SUFFIXES)]:
                return ShardMembers(shards, self.kind, self.caption_key)
            raise ConfigError(f"path={folder!r} holds no {self.kind.name} file ({' '.join(self.kind.suffixes)}).")
        captioned = _caption_files(media, files) | self._json_captions(media, files)
        listed = self._tables_among(files, media, looks_further=len(captioned) < len(media))
        if not listed and (self.file_key or self.caption_key) and not captioned:
            raise ConfigError(f"file_key and caption_key name the columns of a table, and {folder} holds none.")
        items = _merged(media, captioned, listed)
        _report_unused(files, media, items + listed, self.kind)
        return items

    def _media_among(self, files: list[str]) -> list[str]:
        """Without the images that have the name of a video, which are its thumbnails."""
        media = [name for name in files if name.lower().endswith(self.kind.suffixes)]
        videos = {_stem(name) for name in media if not self.kind.is_still(name)}
        return [name for name in media if not self.kind.is_still(name) or _stem(name) not in videos]

    def _json_captions(self, media: list[str], files: list[str]) -> dict[str, LooseFile]:
        """The captions in a JSON file beside each file, for those that have no caption file."""
        records = {_stem(name): name for name in files if name.lower().endswith(".json")}
        captioned = _caption_files(media, files) if records else {}
        found = {}
        for name in media:
            if name not in captioned and (record := records.get(_stem(name)) or records.get(_normal(name))):
                with suppress(ValueError, AttributeError), fs.open_file(record) as file:
                    if (caption := caption_in(json.loads(decode_text(file.read())), self.caption_key)) is not None:
                        found[name] = LooseFile(name, caption, record)
        return found

    def _tables_among(self, files: list[str], media: list[str], looks_further: bool) -> list[LooseFile]:
        """The rows of the `metadata` tables. If there are none and it `looks_further`, of any table with captions."""
        tables = [name for name in files if os.path.basename(name).lower() in _TABLE_NAMES]
        listed = [item for table in tables for item in self._in_table(table)]
        if not tables and looks_further:
            stems = set(map(_stem, media))
            for table in (name for name in files if name.lower().endswith(LIST_SUFFIXES) and _stem(name) not in stems):
                listed += self._captions_in(table)
            _refuse_rival_tables(listed)
        is_other_kind = set(files) - set(media)
        return [item for item in listed if item.name not in is_other_kind]

    def _captions_in(self, table: str) -> list[LooseFile]:
        """The rows with a caption, of a file that may be no table. Its name may show that it is meant as one."""
        try:
            return [item for item in self._in_table(table) if item.text is not None]
        except ConfigError:
            if os.path.basename(table).lower().startswith(("caption", "metadata", "prompt")):
                raise
            return []


def _merged(media: list[str], captioned: dict[str, LooseFile], listed: list[LooseFile]) -> list[LooseFile]:
    """A caption file comes before a table's row. A table also says which of the other files in its folder count."""
    if not listed:
        return _with_captions(media, captioned)
    listed = _spelled_as_found(listed, media)
    both = sorted(captioned.keys() & {item.name for item in listed})
    if both:
        logger.info(f"{len(both)} files of the table also have a caption file, which is taken: {some(both)}.")
    items = [captioned.get(item.name, item) for item in listed]
    items += _with_captions(_beyond_the_table(media, captioned, listed), captioned)
    if captioned:
        items.sort(key=lambda item: item.name)
    return items


def _with_captions(names: list[str], captioned: dict[str, LooseFile]) -> list[LooseFile]:
    return [captioned.get(name) or LooseFile(name) for name in names]


def _spelled_as_found(listed: list[LooseFile], media: list[str]) -> list[LooseFile]:
    spellings = {_normal(name): name for name in media}
    return [item._replace(name=spellings.get(_normal(item.name), item.name)) for item in listed]


def _beyond_the_table(media: list[str], captioned: dict[str, LooseFile], listed: list[LooseFile]) -> list[str]:
    """The files that count though no row names them: those with a caption file, and those in other folders."""
    names = {item.name for item in listed}
    folders = tuple({os.path.dirname(item.text_file or item.name) + "/" for item in listed})
    kept = []
    left_out = []
    for name in media:
        if name in names:
            continue
        if name in captioned or not name.startswith(folders):
            kept.append(name)
        else:
            left_out.append(name)
    if left_out:
        logger.warning(f"{len(left_out)} files are not in the table and are left out: {some(sorted(left_out))}.")
    return kept


def _refuse_rival_tables(listed: list[LooseFile]) -> None:
    tables: dict[str, LooseFile] = {}
    for item in listed:
        first = tables.setdefault(item.name, item)
        if first.text_file != item.text_file:
            raise ConfigError(f"{first.text_file} and {item.text_file} both list {item.name}. Name one as the path.")


def _caption_files(media: list[str], files: list[str]) -> dict[str, LooseFile]:
    """The files that have one: `a.txt` or `a.mp4.txt` beside `a.mp4`, or the only `a.txt`, in a folder of captions."""
    texts: dict[str, str] = {}
    for suffix in reversed(CAPTION_SUFFIXES):
        texts |= {_stem(name): name for name in files if name.lower().endswith(suffix)}
    elsewhere = _captions_kept_apart(media, texts)
    captioned = {}
    for name in media:
        beside = texts.get(_normal(name)) or texts.get(_stem(name))
        text_file = beside or elsewhere.get(os.path.basename(_stem(name)))
        if text_file:
            captioned[name] = LooseFile(name, text_file=text_file)
    return captioned


def _captions_kept_apart(media: list[str], texts: dict[str, str]) -> dict[str, str]:
    """By their bare names, the caption files in folders without media that match exactly one file."""
    media_folders = set(map(os.path.dirname, media))
    apart = [stem for stem in texts if os.path.dirname(stem) not in media_folders]
    uses = Counter(map(os.path.basename, [*apart, *map(_stem, media)]))
    return {os.path.basename(stem): texts[stem] for stem in apart if uses[os.path.basename(stem)] == 2}


def _with_caption_beside(item: LooseFile) -> LooseFile:
    """For a file that is not found by listing its folder, and has no caption so far."""
    if item.text is not None:
        return item
    stems = (item.name, os.path.splitext(item.name)[0])
    candidates = (stem + suffix for suffix in CAPTION_SUFFIXES[:2] for stem in stems)
    return item._replace(text_file=next(filter(fs.file_stamp, candidates), None))


def _report_unused(files: list[str], media: list[str], items: list[LooseFile], kind: Kind) -> None:
    unused = sorted(set(files) - set(media) - {item.text_file for item in items})
    stems = set(map(_stem, media))
    lonely = [name for name in unused if name.lower().endswith(".txt") and _stem(name) not in stems]
    if lonely:
        logger.warning(f"{len(lonely)} of the .txt files have no {kind.name} and are left out, such as {lonely[0]}.")
    if others := sorted(set(unused) - set(lonely)):
        logger.info(f"Left out, since their endings are not those of {kind.name}s: {some(others)}.")
        if any(name.lower().endswith(IMAGES.suffixes) for name in others):
            logger.info("To train on the pictures too, set buckets=True.")


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS and Linux spell an accent in different ways.


def _stem(name: str) -> str:
    return _normal(os.path.splitext(name)[0])
