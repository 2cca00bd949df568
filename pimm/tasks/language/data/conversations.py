"""Chats and texts from JSON, JSON Lines, Parquet and Hugging Face datasets."""

import base64
import contextlib
import logging
import os
import unicodedata
from collections.abc import Iterator
from typing import Any

from pimm.datasets.builder import DATASETS
from pimm.datasets.sources.decoding import Limits, decode_image
from pimm.datasets.sources.files import find_files, with_compressions
from pimm.datasets.sources.source import Source, unreadable
from pimm.tasks.language.data.records import RecordFile
from pimm.tasks.language.data.tables import DatasetRecords, ParquetRecords, RemoteParquetRecords, names_a_dataset
from pimm.tasks.language.encoders.config import ImageToken
from pimm.tasks.language.encoders.records import parse_record
from pimm.tasks.language.encoders.samples import Sample
from pimm.utils import fs
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_EXTENSIONS = (*with_compressions(".jsonl", ".json"), ".parquet")

Records = RecordFile | ParquetRecords | RemoteParquetRecords | DatasetRecords


@DATASETS.register_module()
class JsonConversations(Source):
    """`path` is a file, a folder, a brace or glob pattern, the name of a dataset on the Hub, or a list of those.

    Images are named relative to `image_folder`, by default the folder of their file. `split`, `subset` and `revision`
    choose within a Hugging Face dataset.
    """

    def __init__(
        self,
        path: Any,
        image_folder: str | None = None,
        limits: Any = None,
        split: str | None = None,
        subset: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.image_folder = image_folder and fs.absolute(image_folder)
        if self.image_folder and not fs.as_path(self.image_folder).is_dir():
            raise ConfigError(f"image_folder={self.image_folder!r} is not a folder.")
        self.limits = Limits.from_config(limits)
        self.image_token = getattr(getattr(self.encoder, "sample_config", None), "image_token", ImageToken()).token_str
        self.files: list[Records] = []
        for entry in path if isinstance(path, list | tuple) and path else [path]:
            if names_a_dataset(entry, _EXTENSIONS):
                self.files.append(DatasetRecords(entry, split, subset, revision))
            else:
                self.files += map(self._open, find_files(entry, _EXTENSIONS, "path"))
        if (split or subset or revision) and not any(isinstance(file, DatasetRecords) for file in self.files):
            raise ConfigError(f"split, subset and revision are for Hugging Face datasets, but path={path!r} is files.")
        self.set_parts([len(file) for file in self.files])
        if empty := [file.path for file in self.files if not len(file)]:
            logger.warning(f"{len(empty)} of {len(self.files)} files hold no record. The first is {empty[0]}.")

    def _open(self, path: str) -> Records:
        if not path.lower().endswith(".parquet"):
            return RecordFile(path, self.limits)
        return RemoteParquetRecords(path) if fs.is_url(path) else ParquetRecords(path)

    def sample_id(self, index: int) -> str:
        part, place = self.locate(index)
        return self.files[part].place(place)

    def remote_spans(self, index: int) -> list[fs.Span]:
        """The record's bytes and, once those are here to name them, its images."""
        part, place = self.locate(index)
        file = self.files[part]
        spans = file.spans(place) if hasattr(file, "spans") else []
        if self._has_images() and fs.is_url(self.image_folder or file.path) and all(map(fs.is_cached, spans)):
            paths = (self._spellings(name, file)[0] for name in self._image_names(file, place))
            spans += [fs.Span(path) for path in paths if fs.is_url(path)]
        return spans

    def _has_images(self) -> bool:
        return getattr(self.encoder, "image_processor", True) is not None

    def _image_names(self, file: Records, place: int) -> list[str]:
        """Of the images that are files. A damaged record has none, and is reported when it is read."""
        with contextlib.suppress(ValueError):
            sample = parse_record(file.record(place), "", self.image_token, _path_or_bytes)
            return [image for image in getattr(sample, "images", ()) if isinstance(image, str) and _is_file_name(image)]
        return []

    def read(self, index: int) -> Sample:
        part, place = self.locate(index)
        file = self.files[part]
        try:
            record = file.record(place)
            sample = parse_record(record, file.place(place), self.image_token, lambda image: self._image(image, file))
            self.limits.check_text(sample)
            return sample
        except (OSError, ValueError) as error:
            raise unreadable(file.place(place), error) from error

    def _spellings(self, name: str, file: Records) -> list[str]:
        """The image's path, also as Windows and macOS would spell it."""
        folder = self.image_folder or (file.path if isinstance(file, DatasetRecords) else os.path.dirname(file.path))
        name = name.removeprefix("file://")
        spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
        join = fs.join if fs.is_url(folder) else os.path.join
        return [str(join(folder, own)) for own in dict.fromkeys(spellings) if own == name or not fs.is_url(own)]

    def _image_path(self, name: str, file: Records) -> str:
        paths = self._spellings(name, file)
        return next(filter(_is_file, paths), paths[0])

    def _image(self, image: Any, file: Records) -> Any:
        image = _path_or_bytes(image)
        is_inline = isinstance(image, bytes) or image.startswith("data:")
        if not is_inline and not _is_file_name(image):
            raise ValueError(f"the image {image} is not local to image_folder. Put it there, and give its name")
        path = "given inline" if is_inline else self._image_path(image, file)
        try:
            if is_inline:
                data = image if isinstance(image, bytes) else base64.b64decode(image.partition(",")[2])
                return decode_image(data, self.limits)
            if not _is_file(path):
                raise ValueError("there is no such file. Check image_folder")
            self.limits.check_size(fs.file_size(path), "it")
            with fs.open_file(path) as source:
                return decode_image(source.read(), self.limits)
        except Exception as error:
            raise ValueError(f"image {path}: {error}") from error

    def fingerprint(self) -> Any:
        """The settings and the files, with the images that they name instead of whatever else is in those folders."""
        files = ascii([(file.path, file.stamp) for file in self.files]).encode()
        has_images = self._has_images()
        return {**vars(self), "files": files, "image_folder": has_images and ascii(list(self._image_stamps())).encode()}

    def _image_stamps(self) -> Iterator[Any]:
        folders = [self.image_folder or os.path.dirname(file.path) for file in self.files]
        for folder in filter(fs.is_url, dict.fromkeys(folders)):  # A listing takes far fewer requests than stamps.
            yield fs.RemotePath(folder).entries(recursive=True)
        for file in (file for file, folder in zip(self.files, folders, strict=True) if not fs.is_url(folder)):
            for place in range(len(file)):
                yield from (fs.file_stamp(self._image_path(name, file)) for name in self._image_names(file, place))


def _is_file_name(image: str) -> bool:
    """A record does not get to choose a host for pimm to contact."""
    return not image.startswith("data:") and "://" not in image.removeprefix("file://")


def _is_file(path: str) -> bool:
    return fs.known_file(path) is not None or fs.as_path(path).is_file()


def _path_or_bytes(image: Any) -> Any:
    """A table holds an image as dict(bytes=..., path=...), with either."""
    image = image.get("bytes") or image.get("path") if isinstance(image, dict) else image
    if not isinstance(image, str | bytes):
        raise ValueError("each image must be given by its path")
    return image
