"""Joins several datasets into one."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from pimm.datasets.builder import DATASETS, build_dataset
from pimm.utils.errors import ConfigError


@DATASETS.register_module()
class ConcatDataset(Dataset):
    """The samples of several indexed datasets, one dataset after another, `loop` times over."""

    def __init__(self, datasets: Sequence[Any], loop: int = 1) -> None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise ConfigError(f"datasets={datasets!r} must be a list of one or more dict(type=..., ...).")
        if loop < 1:
            raise ConfigError(f"loop={loop} must be at least 1.")
        self.datasets = [build_dataset(entry) if isinstance(entry, Mapping) else entry for entry in datasets]
        for place, dataset in enumerate(self.datasets):
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
                raise ConfigError(f"datasets[{place}] is a stream. Only datasets with a length can be joined.")
            if not len(dataset):
                raise ConfigError(f"datasets[{place}] is empty.")
        self.loop = loop
        self.collate_fn = getattr(self.datasets[0], "collate_fn", None)
        self.test_mode = all(getattr(dataset, "test_mode", True) for dataset in self.datasets)
        self.draws_random = any(getattr(dataset, "draws_random", False) for dataset in self.datasets)
        self._starts = [0, *accumulate(len(dataset) for dataset in self.datasets)]

    def _locate(self, idx: int) -> tuple[int, int]:
        if not -len(self) <= idx < len(self):
            raise IndexError(f"There is no sample {idx} among {len(self)}.")
        idx %= self._starts[-1]
        place = bisect_right(self._starts, idx) - 1
        return place, idx - self._starts[place]

    def bind_run(self, cfg: Any, model: Any) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "bind_run"):
                dataset.bind_run(cfg, model)

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)

    def sample_id(self, idx: int) -> Any:
        place, own = self._locate(idx)
        dataset = self.datasets[place]
        return dataset.sample_id(own) if hasattr(dataset, "sample_id") else f"{own} of datasets[{place}]"

    def __getitem__(self, idx: int) -> Any:
        place, own = self._locate(idx)
        return self.datasets[place][own]

    def __len__(self) -> int:
        return self._starts[-1] * self.loop
