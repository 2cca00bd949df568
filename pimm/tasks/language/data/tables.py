"""Parquet files and Hugging Face datasets as records, each one seek away in an Arrow file that is mapped to memory."""

import json
import os
import re
from bisect import bisect_right
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, BinaryIO

from pimm.datasets.sources.files import cached_copy
from pimm.utils.errors import ConfigError, import_extra, raise_storage_error
from pimm.utils.fs import Span, file_stamp, is_url, open_file, remote_file

_ROWS_AT_ONCE = 256
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")


class ParquetRecords:
    """A local Parquet file. A row costs its whole row group, so the file is first unpacked into the cache."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.stamp = file_stamp(path)
        self._rows = len(_mapped(path, self.stamp))

    def __len__(self) -> int:
        return self._rows

    def place(self, number: int) -> str:
        return f"{self.path}[{number}]"

    def spans(self, number: int) -> list[Span]:
        return []

    def record(self, number: int) -> Any:
        return _first_row(_mapped(self.path, self.stamp).slice(number, 1))


@lru_cache(maxsize=2**14)
def _mapped(path: str, stamp: object) -> Any:
    arrow = import_extra("pyarrow", "hf")
    parquet = import_extra("pyarrow.parquet", "hf")
    if file_stamp(path) != stamp:
        raise ValueError("the file has changed since the run started")

    def write(copy: BinaryIO) -> None:
        with parquet.ParquetFile(path) as source, arrow.ipc.new_stream(copy, source.schema_arrow) as target:
            for batch in source.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                target.write_batch(batch)

    try:
        with arrow.memory_map(cached_copy(path, "arrow", write)) as file:  # The table keeps the map, not a descriptor.
            return arrow.ipc.open_stream(file).read_all()
    except arrow.ArrowException as error:
        raise ConfigError(f"cannot read {path}: {error}") from error


class RemoteParquetRecords:
    """A remote Parquet file. Only its footer is read at first, and a row group when a row of it is wanted."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.stamp = file_stamp(path)
        try:
            with open_file(path) as file:
                self._metadata = import_extra("pyarrow.parquet", "hf").read_metadata(file)
        except import_extra("pyarrow", "hf").ArrowException as error:
            raise_storage_error(error)
            raise ConfigError(f"cannot read {path}: {error}") from error
        groups = [self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)]
        self._firsts = list(accumulate((group.num_rows for group in groups), initial=0))
        self._spans = [self._span(group) for group in groups]

    def _span(self, group: Any) -> Span:
        columns = [group.column(column) for column in range(group.num_columns)]
        start = min(column.dictionary_page_offset or column.data_page_offset for column in columns)
        return Span(self.path, start, start + sum(column.total_compressed_size for column in columns))

    def __len__(self) -> int:
        return self._firsts[-1]

    def place(self, number: int) -> str:
        return f"{self.path}[{number}]"

    def spans(self, number: int) -> list[Span]:
        group = bisect_right(self._firsts, number) - 1
        is_unpacked = remote_file(self.path).touch(f"group{group}")
        return [] if is_unpacked else [self._spans[group]]

    def record(self, number: int) -> Any:
        group = bisect_right(self._firsts, number) - 1
        while True:
            path = remote_file(self.path).derived(f"group{group}", lambda: self._unpack(group))
            with suppress(FileNotFoundError):  # Evicted just now.
                return _first_row(_mapped_group(str(path)).slice(number - self._firsts[group], 1))

    def _unpack(self, group: int) -> Any:
        arrow = import_extra("pyarrow", "hf")
        parquet = import_extra("pyarrow.parquet", "hf")
        with open_file(self.path) as file:
            source = parquet.ParquetFile(file, metadata=self._metadata, pre_buffer=False)
            table = source.read_row_group(group, use_threads=False)
        content = arrow.BufferOutputStream()
        with arrow.ipc.new_stream(content, table.schema) as target:
            target.write_table(table)
        return content.getvalue()


@lru_cache(maxsize=64)  # Few, since a map keeps the disk space of a file that has been evicted.
def _mapped_group(path: str) -> Any:
    arrow = import_extra("pyarrow", "hf")
    with arrow.memory_map(path) as file:
        return arrow.ipc.open_stream(file).read_all()


def names_a_dataset(path: object, extensions: tuple[str, ...]) -> bool:
    """Whether `path` is for the `datasets` library: a folder that it saved, a dataset's clone, or a name on the Hub."""
    if not isinstance(path, str | os.PathLike) or is_url(path):
        return False
    name = os.path.expanduser(path)
    if not os.path.isdir(name):
        is_local = os.path.exists(name.partition("/")[0]) or name.lower().endswith(extensions)
        return bool(_HUB_NAME.fullmatch(name)) and not is_local
    files = os.listdir(name)
    is_clone = "README.md" in files and not any(file.lower().endswith(extensions) for file in files)
    return is_clone or _is_saved(name)


def _is_saved(folder: str) -> bool:
    def has(name: str) -> bool:
        return os.path.isfile(os.path.join(folder, name))

    return has("dataset_dict.json") or (has("state.json") and has("dataset_info.json"))


class DatasetRecords:
    """One split of a dataset of the `datasets` library, which downloads it and keeps it in its own cache."""

    def __init__(self, path: Any, split: str | None, subset: str | None, revision: str | None) -> None:
        datasets = import_extra("datasets", "hf")
        name = os.path.expanduser(path)
        self.path = os.path.abspath(name) if os.path.isdir(name) else name
        try:
            if _is_saved(name):
                dataset = datasets.load_from_disk(self.path)
            else:
                dataset = datasets.load_dataset(self.path, subset, split=split or "train", revision=revision)
        except Exception as error:
            raise ConfigError(f"cannot load {name!r}, as a file or as a Hugging Face dataset: {error}") from error
        if isinstance(dataset, dict):
            if (split or "train") not in dataset:
                raise ConfigError(f"{name} has no split {split or 'train'!r}. Set split to one of {list(dataset)}.")
            dataset = dataset[split or "train"]
        elif _is_saved(name) and (split or subset or revision):
            raise ConfigError(f"{name} holds a single split. Leave out split, subset and revision.")
        self.stamp = dataset._fingerprint
        self._dataset = dataset.with_format("arrow")
        self._name = ":".join(filter(None, [self.path, subset, split if split != "train" else None]))

    def __len__(self) -> int:
        return len(self._dataset)

    def place(self, number: int) -> str:
        return f"{self._name}[{number}]"

    def spans(self, number: int) -> list[Span]:
        return []

    def record(self, number: int) -> Any:
        return _first_row(self._dataset[number])


def _first_row(table: Any) -> dict[str, Any]:
    return _plain_fields(table.to_pylist()[0], table.schema)


def _plain_fields(values: dict[str, Any], fields: Any) -> dict[str, Any]:
    """A table gives every row the keys of all, with None for those that it lacks. Those are taken out again."""
    return {field.name: _plain(values[field.name], field.type) for field in fields if values[field.name] is not None}


def _plain(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        return _plain_fields(value, kind)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json else value
