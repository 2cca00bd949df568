"""What a dataset may offer, and the base of datasets that are made of datasets.

A dataset has `__len__` and `__getitem__`, or else it is a stream and has `__iter__`. All the rest is optional.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import nn
from torch.utils.data import Dataset, IterableDataset

from pimm.config import Config
from pimm.datasets.builder import build_dataset
from pimm.datasets.loading.buckets import Shape
from pimm.datasets.loading.order import Order
from pimm.utils.errors import ConfigError
from pimm.utils.fs import Span


class DatasetExtras(Protocol):
    """The optional members of a dataset. pimm asks for each by name."""

    #: Joins a list of samples into a batch. `data.collate` overrides it.
    collate_fn: Callable[[list[Any]], Any] | None

    #: False if loading a sample draws no random number, which spares seeding the generators for each.
    draws_random: bool

    #: For a stream: True if it gives each rank other samples, which spares finding that out.
    splits_itself: bool

    def bind_run(self, cfg: Config, model: nn.Module) -> None:
        """Called once the dataset is built, with the config and the model. May raise `ConfigError`."""

    def set_epoch(self, epoch: int) -> None:
        """Called with the number of the pass, in every process that loads."""

    def sample_id(self, index: int) -> Any:
        """A name for the sample, to give in errors. With `source_files`, it tells the samples of any two apart."""

    def source_files(self) -> Sequence[str]:
        """The paths or URLs of the files that the samples come from.

        By them a resume notices other data, and validation data is found to overlap the training data.
        """

    def remote_spans(self, index: int) -> Sequence[Span]:
        """The bytes of remote files that the sample needs, for fetching ahead. It must be quick, and wait for none."""

    def preview(self, index: int) -> Any:
        """The sample's pictures, for `pimm inspect`, where it holds them in a form that cannot be drawn."""

    def make_order(self, seed: int) -> Order:
        """The order of training, if it is not a plain shuffle."""

    def sample_shapes(self) -> Sequence[Shape] | None:
        """Each sample's shape, where only those of one shape can be joined. A step then has samples of one shape."""

    def blend(self) -> tuple[list[int], list[int]]:
        """The sizes of the sources that lie end to end in it, and how often a pass draws from each."""

    #: For `SemSegTester`: how many classes a prediction names for each point, best first.
    ranked_classes: int

    def write_submission(self, folder: Path, name: str, classes: Any) -> None:
        """Called by `SemSegTester` with each cloud's predicted classes, to write them as a benchmark takes them."""

    def finish_results(self, folder: Path, counts: Any) -> None:
        """Called by `SemSegTester` on rank 0, once `folder` holds every prediction."""


@runtime_checkable
class Stateful(Protocol):
    """Whatever can be saved and put back: a stream, a loader, a part of the trainer."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def has_state(source: Any) -> bool:
    """Whether it is `Stateful`, by its own methods or by those that it forwards."""
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` must be iterated, having no index."""
    getitem = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
    return isinstance(dataset, IterableDataset) or (getitem is Dataset.__getitem__ and hasattr(dataset, "__iter__"))


def source_files_of(dataset: Any) -> Sequence[str]:
    """The files that the dataset says it reads, or none."""
    return dataset.source_files() if hasattr(dataset, "source_files") else ()


def shapes_of(dataset: Any) -> Sequence[Shape] | None:
    """The dataset's `sample_shapes`, or None if any of its samples can share a batch."""
    return dataset.sample_shapes() if hasattr(dataset, "sample_shapes") else None


def sample_name(dataset: Any, index: Any) -> str:
    """The index, and the dataset's own name for it if it has one."""
    try:
        return f"{index} ({dataset.sample_id(index)})"
    except Exception:
        return str(index)


class CompositeDataset(Dataset[Any]):
    """The samples of `datasets`, one dataset after another, `loop` times over. It passes the extras on to them."""

    def __init__(self, datasets: Sequence[Any], loop: int = 1) -> None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise ConfigError(f"datasets={datasets!r} must be a list of one or more dict(type=..., ...).")
        if loop < 1:
            raise ConfigError(f"loop={loop} must be at least 1.")
        self.datasets = [build_dataset(entry) if isinstance(entry, Mapping) else entry for entry in datasets]
        for place, dataset in enumerate(self.datasets):
            if is_stream(dataset) or not isinstance(dataset, Sized):
                raise ConfigError(f"datasets[{place}] is a stream. Only datasets with a length can be joined.")
        self.loop = loop
        self.sizes = [len(dataset) for dataset in self.datasets]
        self.starts = list(accumulate(self.sizes, initial=0))
        self.collate_fn = getattr(self.datasets[0], "collate_fn", None)
        self.test_mode = all(getattr(dataset, "test_mode", True) for dataset in self.datasets)

    def locate(self, index: int) -> tuple[int, int]:
        """The dataset that holds a sample, and the sample's index in it."""
        size = self.starts[-1] * self.loop
        if not -size <= index < size:
            raise IndexError(f"There is no sample {index} among {size}.")
        index = int(index) % self.starts[-1]
        place = bisect_right(self.starts, index) - 1
        return place, index - self.starts[place]

    def __getitem__(self, index: int) -> Any:
        place, inner = self.locate(index)
        return self.datasets[place][inner]

    def __len__(self) -> int:
        for place, (dataset, size) in enumerate(zip(self.datasets, self.sizes, strict=True)):
            if len(dataset) != size:
                raise ConfigError(
                    f"datasets[{place}] had {size} samples when it was joined, and now has {len(dataset)}."
                )
        return self.starts[-1] * self.loop

    def bind_run(self, cfg: Config, model: nn.Module) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "bind_run"):
                dataset.bind_run(cfg, model)

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)

    def sample_shapes(self) -> Sequence[Shape] | None:
        """The samples of a dataset that states no shapes form a bucket by themselves."""
        stated = [shapes_of(dataset) for dataset in self.datasets]
        if not any(stated):
            return None
        shapes: list[Shape] = []
        for place, size in enumerate(self.sizes):
            shapes += stated[place] or [(0, place)] * size
        return shapes * self.loop

    def preview(self, index: int) -> Any:
        place, inner = self.locate(index)
        return self.datasets[place].preview(inner) if hasattr(self.datasets[place], "preview") else None

    def sample_id(self, index: int) -> Any:
        place, inner = self.locate(index)
        dataset = self.datasets[place]
        return dataset.sample_id(inner) if hasattr(dataset, "sample_id") else f"{inner} of datasets[{place}]"

    def remote_spans(self, index: int) -> Sequence[Span]:
        place, inner = self.locate(index)
        dataset = self.datasets[place]
        return dataset.remote_spans(inner) if hasattr(dataset, "remote_spans") else ()

    def source_files(self) -> Sequence[str]:
        return [file for dataset in self.datasets for file in source_files_of(dataset)]
