"""Point clouds in Pointcept's folder layout."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from pimm.config import Config
from pimm.datasets import tally
from pimm.datasets.builder import DATASETS
from pimm.datasets.compose import Compose
from pimm.tasks.points.data.folders import array_files, list_clouds, read_cloud, remote_arrays
from pimm.tasks.points.data.pipeline import collected_keys
from pimm.tasks.points.transforms.points import Sample, set_per_point
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.fs import Span

#: A transform as a config gives it: `dict(type=..., ...)` or a callable.
TransformConfig = Mapping[str, Any] | Callable[[Sample], Any]

_TEST_KEYS = ("voxelize", "crop", "post_transform", "aug_transform")
_WHOLE_CLOUD_KEYS = ("name", "segment", "origin_segment", "inverse")


@DATASETS.register_module()
class DefaultDataset(Dataset):
    """Reads `<data_root>/<split>/<sample>/{coord,color,normal,strength,segment,instance,pose}.npy`.

    Only `coord.npy` is needed. For another layout, override `get_data_list`, and `read_cloud` or `get_data`.

    Args:
        split: A folder's name, several, or a JSON file that lists sample folders from `data_root`.
        transform: A list of transforms.
        test_mode: An item is a whole cloud's labels and its `fragment_list`, made as `test_cfg` says.
        test_cfg: `aug_transform` (a list of transforms for each view), `voxelize` and `crop` (transforms that split
            a view into fragments) and `post_transform` (for each fragment).
        cache: Must be False. Pointcept's shared-memory cache is not supported.
        ignore_index: The label of points that do not count. By default `data.ignore_index`, or -1.
        loop: Repeats the samples.
        num_classes: What labels are checked against, after the transforms. By default `data.num_classes`.
    """

    VALID_ASSETS: Sequence[str] = ("coord", "color", "normal", "strength", "segment", "instance", "pose")
    #: How many classes a prediction names for each point, best first.
    ranked_classes = 1

    def __init__(
        self,
        split: str | Sequence[str] = "train",
        data_root: str = "data/dataset",
        transform: Sequence[TransformConfig] | None = None,
        test_mode: bool = False,
        test_cfg: Mapping[str, Any] | None = None,
        cache: bool = False,
        ignore_index: int = -1,
        loop: int = 1,
        num_classes: int | None = None,
    ) -> None:
        if cache:
            raise ConfigError("cache=True (Pointcept's shared-memory cache) is not supported. Remove it.")
        if loop < 1:
            raise ConfigError(f"loop={loop} must be at least 1.")
        if test_cfg and not test_mode:
            raise ConfigError("test_cfg takes effect only with test_mode=True.")
        self.split = split
        self.data_root = os.fspath(data_root)
        self.transform = Compose(transform)
        self.test_mode = test_mode
        self.ignore_index = ignore_index
        self.loop = 1 if test_mode else loop
        self.num_classes = num_classes
        # Pointcept's subclasses read these two.
        self.test_cfg = test_cfg
        self.cache = cache
        if test_mode:
            self._build_test_stages(test_cfg or {})
        self.data_list = self.get_data_list()

    def _build_test_stages(self, test_cfg: Mapping[str, Any]) -> None:
        for key in test_cfg:
            if key not in _TEST_KEYS:
                hint = suggest(key, _TEST_KEYS) or f" It takes: {', '.join(_TEST_KEYS)}."
                raise ConfigError(f"test_cfg has an unknown key {key!r}.{hint}")
        self.aug_transform = [Compose(view) for view in test_cfg.get("aug_transform") or [[]]]
        self.splitters = [Compose([test_cfg[key]]) for key in ("voxelize", "crop") if test_cfg.get(key)]
        self.post_transform = Compose(test_cfg.get("post_transform"))

    def all_transforms(self) -> list[Callable[[Sample], Any]]:
        """The transforms between a stored cloud and the model, apart from the test's views."""
        stages = [self.transform]
        if self.test_mode:
            stages += [*self.splitters, self.post_transform]
        return [transform for stage in stages for transform in stage.transforms]

    def bind_run(self, cfg: Config, model: nn.Module | None) -> None:
        """Take `num_classes` and `ignore_index` from `cfg.data`, where they were left at their defaults."""
        if self.num_classes is None:
            self.num_classes = cfg.data.get("num_classes")
        if self.ignore_index == -1 and cfg.data.get("ignore_index") is not None:
            self.ignore_index = cfg.data["ignore_index"]

    @property
    def splits(self) -> list[str]:
        if isinstance(self.split, str | os.PathLike):
            return [os.fspath(self.split)]
        return [os.fspath(split) for split in self.split]

    def get_data_list(self) -> list[Any]:
        """The folders of all samples."""
        return [folder for split in self.splits for folder in list_clouds(self.data_root, split)]

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(os.path.basename(folder) for folder in set(self.data_list))

    def get_data_name(self, idx: int) -> str:
        """The folder's name, or `<split>-<name>` where two splits use it."""
        name = os.path.basename(self.data_list[idx % len(self.data_list)])
        if self._name_counts[name] > 1:
            return f"{self.get_split_name(idx)}-{name}"
        return name

    def get_scan_name(self, idx: int) -> str:
        """The name of the scan that the sample is, or is a tile of."""
        return self.get_data_name(idx)

    def get_split_name(self, idx: int) -> str:
        return os.path.basename(os.path.dirname(self.data_list[idx % len(self.data_list)]))

    def sample_id(self, idx: int) -> str:
        return str(self.data_list[idx % len(self.data_list)])

    def source_files(self) -> Sequence[str]:
        """The files that the samples come from, for the entries of `data_list` that are paths."""
        paths = [os.fspath(entry) for entry in self.data_list if isinstance(entry, str | os.PathLike)]
        return [file for path in dict.fromkeys(paths) for file in array_files(path, self.VALID_ASSETS)]

    def remote_spans(self, idx: int) -> list[Span]:
        return remote_arrays(self.data_list[idx % len(self.data_list)], self.VALID_ASSETS)

    def read_cloud(self, entry: Any) -> Sample:
        """The arrays of one entry of `data_list`."""
        return read_cloud(entry, self.VALID_ASSETS)

    def get_data(self, idx: int) -> Sample:
        """One cloud as it is stored, with `name` and `split`. Missing labels become `ignore_index`."""
        sample = self.read_cloud(self.data_list[idx % len(self.data_list)])
        if "segment" not in sample and self.needs_labels:
            tally.count("unlabelled_clouds", note=f"{self.sample_id(idx)} has no labels, so no point of it counts.")
        for key, missing in (("segment", self.ignore_index), ("instance", -1)):
            if key not in sample:
                sample[key] = np.full(len(sample["coord"]), missing, dtype=np.int32)
        return sample | {"name": self.get_data_name(idx), "split": self.get_split_name(idx)}

    @cached_property
    def needs_labels(self) -> bool:
        """Not in a test, nor where `Collect` passes no labels on, as in pre-training."""
        keys = collected_keys(self.all_transforms())
        return not self.test_mode and (keys is None or not keys.isdisjoint(("segment", "origin_segment")))

    def prepare_train_data(self, idx: int) -> Sample:
        return self._transformed(self.get_data(idx), idx)

    def _transformed(self, sample: Sample, idx: int) -> Sample:
        sample = self.transform(sample)
        if isinstance(sample, list):
            raise ConfigError("transform made fragments. GridSample(mode='test') belongs in test_cfg.voxelize.")
        # After the transforms, since one of them may map raw labels to classes.
        for key in ("segment", "origin_segment"):
            if key in sample and (problem := self.label_problem(np.asarray(sample[key]))):
                raise ValueError(f"Sample {self.sample_id(idx)}: {key} {problem}")
        return sample

    def prepare_test_data(self, idx: int) -> Sample:
        stored = self.get_data(idx)
        sample = self._transformed(stored, idx)
        reached = len(sample["inverse"] if "inverse" in sample else sample["coord"])
        if lost := len(stored["coord"]) - reached:
            advice = "A GridSample there needs return_inverse=True."
            tally.count("untested_points", lost, f"transform drops {lost} points of {self.sample_id(idx)}. {advice}")
        if "inverse" in sample and "origin_segment" not in sample:
            raise ConfigError("With 'inverse', the full cloud's labels are needed. Put Copy before GridSample.")

        item = {key: sample.pop(key) for key in _WHOLE_CLOUD_KEYS if key in sample}
        item["num_points"] = len(sample["coord"])
        item["fragment_list"] = self._fragments(sample)
        if not lost:
            item["scan"] = self.get_scan_name(idx)
            item["stored_coord"] = stored["coord"]
        return item

    def _fragments(self, sample: Sample) -> list[Sample]:
        set_per_point(sample, "index", np.arange(len(sample["coord"])))
        fragments = [view(copy.deepcopy(sample)) for view in self.aug_transform]
        for splitter in self.splitters:
            fragments = [part for fragment in fragments for part in _as_list(splitter(fragment))]
        return [self.post_transform(fragment) for fragment in fragments]

    def label_problem(self, labels: np.ndarray) -> str | None:
        """What is wrong with these labels, as a sentence without its subject."""
        if not self.num_classes:
            return None
        is_wrong = ((labels < 0) | (labels >= self.num_classes)) & (labels != self.ignore_index)
        if not is_wrong.any():
            return None
        return (
            f"has the label {labels[is_wrong][0]}. With num_classes={self.num_classes}, labels run from 0 to "
            f"{self.num_classes - 1}, or are {self.ignore_index}."
        )

    def write_submission(self, folder: Path, name: str, classes: np.ndarray) -> None:
        """Write one cloud's predicted classes under `folder` as its benchmark's server takes them, if there is one."""

    def finish_results(self, folder: Path, counts: np.ndarray | None) -> None:
        """Called once, when `folder` holds every prediction. `counts` is (intersection, union, target) by class."""

    def __getitem__(self, idx: int) -> Sample:
        if not -len(self) <= idx < len(self):
            raise IndexError(f"There is no sample {idx} among {len(self)}.")
        if self.test_mode:
            return self.prepare_test_data(idx)
        return self.prepare_train_data(idx)

    def __len__(self) -> int:
        return len(self.data_list) * self.loop


def _as_list(parts: Sample | list[Sample]) -> list[Sample]:
    return parts if isinstance(parts, list) else [parts]
