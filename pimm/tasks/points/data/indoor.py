"""The indoor benchmarks, in the folders of `.npy` files that Pointcept's preprocessing writes."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pimm.datasets.builder import DATASETS
from pimm.tasks.points.data.arrays import LABELS, mapped_labels
from pimm.tasks.points.data.defaults import DefaultDataset
from pimm.tasks.points.data.folders import checked_arrays, list_clouds, read_arrays, read_lines
from pimm.tasks.points.data.labels import AEO_CLASSES, VALID_CLASS_IDS_20, VALID_CLASS_IDS_200
from pimm.tasks.points.instances.precision import Proposals
from pimm.tasks.points.transforms.points import Sample
from pimm.utils.errors import ConfigError
from pimm.utils.fs import as_path, write_atomically
from pimm.utils.pickles import read_torch_file


def _write_rows(path: Path, values: np.ndarray) -> None:
    text = io.BytesIO()
    np.savetxt(text, values, fmt="%d", delimiter=",")
    write_atomically(path, text.getvalue())


@DATASETS.register_module()
class ScanNetDataset(DefaultDataset):
    """ScanNet's 20 classes.

    Args:
        lr_file: For the data-efficient benchmark, a text file that lists the scenes to train on.
        la_file: For that benchmark too, a file that maps each scene to the rows that keep their labels.
        allow_pickle: Lets `la_file` run code, if it holds more than plain values and arrays.
        if_color: False makes all colours 0.
    """

    VALID_ASSETS: Sequence[str] = ("coord", "color", "normal", "segment20", "instance")
    class2id = np.array(VALID_CLASS_IDS_20)

    def __init__(
        self,
        lr_file: str | None = None,
        la_file: str | None = None,
        allow_pickle: bool = False,
        if_color: bool = True,
        **kwargs: Any,
    ) -> None:
        self.if_color = if_color
        self.lr = None if lr_file is None else read_lines(lr_file)
        self.la = None if la_file is None else read_torch_file(as_path(la_file), allow_pickle)
        super().__init__(**kwargs)

    def get_data_list(self) -> list[str]:
        if self.lr is None:
            return super().get_data_list()
        scenes = {os.path.basename(folder): folder for folder in list_clouds(self.data_root, "train")}
        if missing := [name for name in self.lr if name not in scenes]:
            raise ConfigError(f"lr_file lists {missing[0]!r}, which is not in {self.data_root}/train.")
        return [scenes[name] for name in self.lr]

    def read_cloud(self, entry: str) -> Sample:
        arrays = read_arrays(entry, self.VALID_ASSETS)
        for key in list(arrays):
            if key.startswith("segment"):
                arrays["segment"] = arrays.pop(key)
        cloud = checked_arrays(entry, arrays)
        if not self.if_color:
            cloud["color"] = np.zeros(cloud["coord"].shape, dtype=np.float32)
        if self.la is not None and "segment" in cloud:
            scene = os.path.basename(entry)
            if scene not in self.la:
                raise ValueError(f"Sample {entry} is not in la_file.")
            rows = np.asarray(self.la[scene], dtype=np.int64)
            labels = np.full_like(cloud["segment"], self.ignore_index)
            labels[rows] = cloud["segment"][rows]
            cloud["segment"] = labels
            cloud["sampled_index"] = rows
        return cloud

    def write_submission(self, folder: Path, name: str, classes: np.ndarray) -> None:
        _write_rows(folder / f"{name}.txt", self.class2id[classes])


@DATASETS.register_module()
class ScanNet200Dataset(ScanNetDataset):
    """The same scenes with 200 classes."""

    VALID_ASSETS = ("coord", "color", "normal", "segment200", "instance")
    class2id = np.array(VALID_CLASS_IDS_200)


@DATASETS.register_module()
class ScanNetPPDataset(DefaultDataset):
    """ScanNet++. Of a point's several labels the first is used, and a prediction names the three best classes.

    `multilabel` must be False.
    """

    VALID_ASSETS = ("coord", "color", "normal", "superpoint", "segment", "instance")
    ranked_classes = 3

    def __init__(self, multilabel: bool = False, **kwargs: Any) -> None:
        if multilabel:
            raise ConfigError("multilabel=True is not supported, here or in Pointcept.")
        super().__init__(**kwargs)

    def read_cloud(self, entry: str) -> Sample:
        arrays = read_arrays(entry, self.VALID_ASSETS)
        firsts = {key: arrays[key][:, 0] for key in LABELS if key in arrays and arrays[key].ndim == 2}
        return checked_arrays(entry, arrays | firsts)

    def write_submission(self, folder: Path, name: str, classes: np.ndarray) -> None:
        _write_rows(folder / f"{name}.txt", classes)

    def write_instances(self, folder: Path, name: str, proposals: Proposals) -> None:
        """One file for each mask, with the starts, from 1, and the lengths of its runs, and a list of those files."""
        lines = []
        for number, label in enumerate(proposals.classes.tolist()):
            mask = proposals.masks[number].toarray()[0] > 0
            edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)) + 1
            edges[1::2] -= edges[::2]
            path = f"predicted_masks/{name}_{number:03d}.json"
            runs = {"length": len(mask), "counts": " ".join(map(str, edges.tolist()))}
            write_atomically(folder / path, json.dumps(runs).encode())
            lines.append(f"{path} {label} 1.000\n")
        write_atomically(folder / f"{name}.txt", "".join(lines).encode())


@DATASETS.register_module()
class S3DISDataset(DefaultDataset):
    """S3DIS, whose splits are `Area_1` to `Area_6`. A test leaves `<split>.pth`, for adding up the six folds."""

    def get_data_name(self, idx: int) -> str:
        return f"{self.get_split_name(idx)}-{os.path.basename(self.sample_id(idx))}"

    def finish_results(self, folder: Path, counts: np.ndarray | None) -> None:
        if counts is not None:
            file = io.BytesIO()
            torch.save(dict(zip(("intersection", "union", "target"), counts, strict=True)), file)
            areas = "-".join(Path(split).stem for split in self.splits)
            write_atomically(folder / f"{areas}.pth", file.getvalue())


@DATASETS.register_module()
class AEODataset(DefaultDataset):
    """Aria Everyday Objects, with its 41 labels mapped to 16 classes."""

    def read_cloud(self, entry: str) -> Sample:
        cloud = super().read_cloud(entry)
        if "segment" in cloud:
            cloud["segment"] = mapped_labels(cloud["segment"], AEO_CLASSES | {-1: -1}, self.ignore_index, entry)
        return cloud


@DATASETS.register_module()
class HM3DDataset(DefaultDataset):
    """Habitat-Matterport 3D. `force_label` leaves out the rooms that have no labels."""

    def __init__(self, force_label: bool = True, **kwargs: Any) -> None:
        self.force_label = force_label
        super().__init__(**kwargs)

    def get_data_list(self) -> list[str]:
        rooms = super().get_data_list()
        return [room for room in rooms if not self.force_label or os.path.isfile(os.path.join(room, "segment.npy"))]


class NestedDataset(DefaultDataset):
    """Samples lie one level deeper, at `<split>/<group>/<sample>/`, and are named `<group>_<sample>`."""

    def get_data_list(self) -> list[str]:
        return [folder for group in super().get_data_list() for folder in list_clouds(*os.path.split(group))]

    def get_data_name(self, idx: int) -> str:
        return "_".join(Path(self.sample_id(idx)).parts[-2:])

    def get_split_name(self, idx: int) -> str:
        return Path(self.sample_id(idx)).parts[-3]


@DATASETS.register_module()
class Structured3DDataset(NestedDataset):
    """Structured3D, at `<split>/<scene>/<room>/`."""
