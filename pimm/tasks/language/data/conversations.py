"""Chats and texts from JSON, JSON Lines, Parquet and Hugging Face datasets."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from pimm.config.config import Config
from pimm.datasets.builder import DATASETS
from pimm.datasets.loading.order import permute
from pimm.datasets.packing.lengths import find_bad_samples
from pimm.datasets.sources.decoding import Limits
from pimm.datasets.sources.files import Paths, find_files, with_compressions
from pimm.datasets.sources.source import Source, unreadable
from pimm.tasks.language.data.images import ImageFolder, is_file_name, path_or_bytes
from pimm.tasks.language.data.records import RecordFile
from pimm.tasks.language.data.tables import DatasetRecords, ParquetRecords, RemoteParquetRecords, names_a_dataset
from pimm.tasks.language.encoders.config import ImageToken
from pimm.tasks.language.encoders.records import parse_record
from pimm.tasks.language.encoders.samples import Sample
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.utils import fs
from pimm.utils.errors import ConfigError, some
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

Records = RecordFile | ParquetRecords | RemoteParquetRecords | DatasetRecords

EXTENSIONS = (*with_compressions(".jsonl", ".json"), ".parquet")
_MOST_HELD_OUT = 1000


@DATASETS.register_module()
class JsonConversations(Source):
    """Records of chats, completions, preferences or plain text, in any mix.

    Args:
        path: A JSON, JSON Lines or Parquet file, a folder, a brace or glob pattern, the name of a dataset on the Hub,
            or a list of those.
        image_folder: Where the images that records name lie. By default it is the folder of the record's file.
        limits: A dict that changes the limits on a record's and an image's size.
        split: The split of a Hugging Face dataset, by default "train".
        subset: Its subset.
        revision: Its revision.
        holdout: The share of the records that is set aside for validation: whole records, and 1,000 at most. The
            choice does not depend on the run's seed.
        held_out: True gives the records that are set aside, and False the others.
        encoder: A `MultiModalTaskEncoder` or its arguments. It also joins the samples into batches.
        transform: A list of transforms for each sample, before it is encoded.
    """

    def __init__(
        self,
        path: Paths,
        image_folder: str | None = None,
        limits: Mapping[str, int] | None = None,
        split: str | None = None,
        subset: str | None = None,
        revision: str | None = None,
        holdout: float = 0.0,
        held_out: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.image_folder = image_folder and fs.absolute(image_folder)
        if self.image_folder and not fs.as_path(self.image_folder).is_dir():
            raise ConfigError(f"image_folder={self.image_folder!r} is not a folder.")
        self.limits = Limits.from_config(limits)
        has_config = isinstance(self.encoder, MultiModalTaskEncoder)
        self.image_token = (self.encoder.sample_config.image_token if has_config else ImageToken()).token_str
        self.files = self._open_all(path, split, subset, revision)
        self.set_parts([len(file) for file in self.files])
        if empty := [file.path for file in self.files if not len(file)]:
            logger.warning(f"{len(empty)} of {len(self.files)} files hold no record. The first is {empty[0]}.")
        self._arguments = dict(path=path, split=split, subset=subset, held_out=held_out or None)
        #: The numbers of the records that are used, or None for all.
        self._chosen = _choose_records(self.starts[-1], holdout, held_out)

    def _open(self, path: str) -> Records:
        if not path.lower().endswith(".parquet"):
            return RecordFile(path, self.limits)
        return RemoteParquetRecords(path) if fs.is_url(path) else ParquetRecords(path)

    def __len__(self) -> int:
        return super().__len__() if self._chosen is None else len(self._chosen)

    def _find(self, index: int) -> tuple[Records, int]:
        """The file that holds a sample, and the record's number in it."""
        part, number = self.locate(index if self._chosen is None else self._chosen[index])
        return self.files[part], number

    def record(self, index: int) -> Any:
        """The record as its file has it."""
        file, number = self._find(index)
        try:
            return file.record(number)
        except (OSError, ValueError) as error:
            raise unreadable(file.place(number), error) from error

    def read(self, index: int) -> Sample:
        return self.parse(self.record(index), index)

    def parse(self, record: object, index: int) -> Sample:
        """The sample of `record`, which stands at `index`, with its images loaded."""
        file, number = self._find(index)
        try:
            sample = parse_record(record, file.place(number), self.image_token, self._images(file).load)
            self.limits.check_text(sample)
        except (OSError, ValueError) as error:
            raise unreadable(file.place(number), error) from error
        return sample

    def sample_id(self, index: int) -> str:
        file, number = self._find(index)
        return file.place(number)

    def source_files(self) -> list[str]:
        return [file.path for file in self.files]

    def _open_all(self, path: Paths, split: str | None, subset: str | None, revision: str | None) -> list[Records]:
        entries = path if isinstance(path, list | tuple) and path else [path]
        files: list[Records] = []
        has_dataset = False
        for entry in entries:
            if names_a_dataset(entry, EXTENSIONS):
                files.append(DatasetRecords(entry, split, subset, revision))
                has_dataset = True
            else:
                files += map(self._open, find_files(entry, EXTENSIONS, "path"))
        if (split or subset or revision) and not has_dataset:
            raise ConfigError(f"split, subset and revision are for Hugging Face datasets, but path={path!r} is files.")
        return files

    def bind_run(self, cfg: Config, model: nn.Module | None) -> None:
        """Find the records that the chat template cannot write, before the first step.

        Packing does that for the data that it measures. Remote files are not read through for it.
        """
        is_training = self._is_described_by(cfg.data.train)
        is_measured = is_training and cfg.data.get("packing") is not None
        if model is None or is_measured or not self._can_try_template():
            return
        bad = find_bad_samples(self, self.encoder, cfg.data.get("max_bad_samples", 0))
        if len(bad) and not is_training:  # Training counts its bad samples as it meets them.
            names = some([self.sample_id(index) for index in bad])
            logger.warning(f"{len(bad)} held-out records cannot be used, and are left out: {names}.")
            self._chosen = np.delete(np.arange(len(self)) if self._chosen is None else self._chosen, bad)

    def _is_described_by(self, settings: Mapping[str, Any]) -> bool:
        return all(settings.get(key) in (value, value or False) for key, value in self._arguments.items())

    def _can_try_template(self) -> bool:
        if not isinstance(self.encoder, MultiModalTaskEncoder) or not self.encoder.chat.has_template:
            return False
        is_remote = any(map(fs.is_url, [*self.source_files(), self.image_folder or ""]))
        return len(self) > 0 and not is_remote

    def remote_spans(self, index: int) -> list[fs.Span]:
        """The record's bytes and, once those are here to name them, its images."""
        file, number = self._find(index)
        spans = file.spans(number)
        images = self._images(file)
        if self._reads_images() and fs.is_url(images.folder) and all(map(fs.is_cached, spans)):
            paths = (images.spellings(name)[0] for name in self._image_names(file, number))
            spans += [fs.Span(path) for path in paths if fs.is_url(path)]
        return spans

    def _images(self, file: Records) -> ImageFolder:
        default = file.path if isinstance(file, DatasetRecords) else os.path.dirname(file.path)
        return ImageFolder(self.image_folder or default, self.limits)

    def _reads_images(self) -> bool:
        return getattr(self.encoder, "image_processor", True) is not None

    def _image_names(self, file: Records, number: int) -> list[str]:
        """The images of a record that are files. A damaged record has none, and is reported when it is read."""
        images: Sequence[object] = ()
        with contextlib.suppress(ValueError):
            images = getattr(parse_record(file.record(number), "", self.image_token, path_or_bytes), "images", ())
        return [image for image in images if isinstance(image, str) and is_file_name(image)]

    def fingerprint(self) -> object:
        """The settings and the files, with the images that they name instead of whatever else is in those folders."""
        files = ascii([(file.path, file.stamp) for file in self.files]).encode()
        images = ascii(list(self._image_stamps())).encode() if self._reads_images() else None
        return {**vars(self), "files": files, "image_folder": images, "_arguments": None}

    def _image_stamps(self) -> Iterator[object]:
        folders = dict.fromkeys(self._images(file).folder for file in self.files)
        for folder in filter(fs.is_url, folders):  # A listing takes far fewer requests than stamps.
            yield fs.RemotePath(folder).entries(recursive=True)
        for file in self.files:
            images = self._images(file)
            for number in range(0 if fs.is_url(images.folder) else len(file)):
                yield from (fs.file_stamp(images.find(name)) for name in self._image_names(file, number))


def _choose_records(total: int, holdout: float, held_out: bool) -> np.ndarray | None:
    if not 0 <= holdout < 1 or (held_out and not holdout):
        raise ConfigError(f"holdout={holdout} must be below 1, and above 0 for held_out=True.")
    if not holdout:
        return None
    if total < 2:
        raise ConfigError(f"holdout={holdout} cannot spare any of {total} records. Give more, or set evaluate=False.")
    count = min(math.ceil(holdout * total), _MOST_HELD_OUT, total - 1)
    set_aside = np.sort(permute(np.arange(count), total, derive_seed("holdout")))
    return set_aside if held_out else np.delete(np.arange(total), set_aside)
