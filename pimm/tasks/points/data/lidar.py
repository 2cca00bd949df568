"""The driving benchmarks: SemanticKITTI and nuScenes from their raw files, and Waymo as Pointcept prepares it."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pimm.datasets.builder import DATASETS
from pimm.tasks.points.data.arrays import checked_cloud, mapped_labels
from pimm.tasks.points.data.defaults import DefaultDataset
from pimm.tasks.points.data.folders import split_path
from pimm.tasks.points.data.indoor import NestedDataset
from pimm.tasks.points.data.labels import NUSCENES_CLASSES, SEMANTIC_KITTI_CLASSES, SEMANTIC_KITTI_CODES
from pimm.tasks.points.transforms.points import POINT_KEYS, Sample
from pimm.utils.errors import ConfigError
from pimm.utils.fs import write_atomically
from pimm.utils.pickles import read_pickle

_KITTI_SEQUENCES = {"train": (0, 1, 2, 3, 4, 5, 6, 7, 9, 10), "val": (8,), "test": tuple(range(11, 22))}


def _read_scan(path: Path, columns: int) -> np.ndarray:
    if path.stat().st_size % (4 * columns):
        raise ValueError(f"Sample {path} is cut off, or does not hold rows of {columns} float32 values.")
    return np.fromfile(path, dtype="<f4").reshape(-1, columns)


@DATASETS.register_module()
class SemanticKITTIDataset(DefaultDataset):
    """Reads `<data_root>/dataset/sequences/<SS>/velodyne/*.bin`, and the labels beside them as 19 classes."""

    def get_data_list(self) -> list[str]:
        if not set(self.splits) <= set(_KITTI_SEQUENCES):
            raise ConfigError(f"split={self.split!r} must name 'train', 'val' or 'test'.")
        sequences = [sequence for split in self.splits for sequence in _KITTI_SEQUENCES[split]]
        folders = [split_path(self.data_root, f"dataset/sequences/{sequence:02d}/velodyne") for sequence in sequences]
        return [str(scan) for folder in folders for scan in sorted(folder.glob("[!.]*.bin"))]

    def get_data_name(self, idx: int) -> str:
        scan = Path(self.sample_id(idx))
        return f"{scan.parts[-3]}_{scan.stem}"

    def get_split_name(self, idx: int) -> str:
        sequence = int(Path(self.sample_id(idx)).parts[-3])
        return next(split for split, sequences in _KITTI_SEQUENCES.items() if sequence in sequences)

    def read_cloud(self, entry: str) -> Sample:
        path = Path(entry)
        scan = _read_scan(path, 4)
        labels = path.parents[1] / "labels" / f"{path.stem}.label"
        arrays = {"coord": scan[:, :3], "strength": scan[:, 3:]}
        if labels.exists():
            codes = np.fromfile(labels, dtype="<u4") & 0xFFFF
            arrays["segment"] = mapped_labels(codes, SEMANTIC_KITTI_CLASSES, self.ignore_index, entry)
        return checked_cloud(arrays, entry, {"coord": "the scan", "segment": labels.name})

    def write_submission(self, folder: Path, name: str, classes: np.ndarray) -> None:
        sequence, frame = name.split("_", 1)
        codes = np.array(SEMANTIC_KITTI_CODES, dtype="<u4")[classes]
        write_atomically(folder / "sequences" / sequence / "predictions" / f"{frame}.label", codes.tobytes())


@DATASETS.register_module()
class NuScenesDataset(DefaultDataset):
    """Reads the scans under `<data_root>/raw/` that `info/nuscenes_infos_<sweeps>sweeps_<split>.pkl` lists.

    `sweeps` only chooses that index. `allow_pickle` lets it run code, if it holds more than plain values and arrays.
    """

    def __init__(self, sweeps: int = 10, allow_pickle: bool = False, **kwargs: Any) -> None:
        self.sweeps = sweeps
        self.allow_pickle = allow_pickle
        super().__init__(**kwargs)

    def get_data_list(self) -> list[dict[str, Any]]:
        scans = []
        for split in self.splits:
            index = split_path(self.data_root, f"info/nuscenes_infos_{self.sweeps}sweeps_{split}.pkl")
            scans += [info | {"split": split} for info in read_pickle(index, self.allow_pickle)]
        return scans

    def get_data_name(self, idx: int) -> str:
        return self.data_list[idx % len(self.data_list)]["lidar_token"]

    def get_split_name(self, idx: int) -> str:
        return self.data_list[idx % len(self.data_list)]["split"]

    def sample_id(self, idx: int) -> str:
        return self.data_list[idx % len(self.data_list)]["lidar_path"]

    def source_files(self) -> list[str]:
        raw = Path(self.data_root, "raw").expanduser()
        return [str(raw / entry["lidar_path"]) for entry in self.data_list]

    def read_cloud(self, entry: dict[str, Any]) -> Sample:
        raw = Path(self.data_root, "raw").expanduser()
        source = entry["lidar_path"]
        scan = _read_scan(raw / source, 5)
        arrays = {"coord": scan[:, :3], "strength": scan[:, 3:4] / 255}
        if "gt_segment_path" in entry:
            codes = np.fromfile(raw / entry["gt_segment_path"], dtype=np.uint8)
            arrays["segment"] = mapped_labels(codes, NUSCENES_CLASSES, self.ignore_index, source)
        return checked_cloud(arrays, source, {"coord": "the scan", "segment": entry.get("gt_segment_path", "")})

    def write_submission(self, folder: Path, name: str, classes: np.ndarray) -> None:
        write_atomically(folder / "lidarseg/test" / f"{name}_lidarseg.bin", (classes + 1).astype(np.uint8).tobytes())

    def finish_results(self, folder: Path, counts: np.ndarray | None) -> None:
        meta = {f"use_{source}": source == "lidar" for source in ("camera", "lidar", "radar", "map", "external")}
        write_atomically(folder / "submit/test/submission.json", json.dumps({"meta": meta}, indent=4).encode())


@DATASETS.register_module()
class WaymoDataset(NestedDataset):
    """Waymo Open, at `<split>/<sequence>/<frame>/`.

    `timestamp` lists further frames of the sequence, as offsets, whose points are moved into this frame and appended.
    They keep their labels with `reference_label`. `timing_embedding` adds the offset as a column of `strength`.
    """

    def __init__(
        self,
        timestamp: Sequence[int] = (0,),
        reference_label: bool = True,
        timing_embedding: bool = False,
        **kwargs: Any,
    ) -> None:
        if not timestamp or timestamp[0] != 0:
            raise ConfigError(f"timestamp={timestamp} must begin with 0, the frame itself.")
        self.timestamp = timestamp
        self.reference_label = reference_label
        self.timing_embedding = timing_embedding
        super().__init__(**kwargs)

    def get_data(self, idx: int) -> Sample:
        idx %= len(self.data_list)
        main = self._frame(idx, 0)
        steps = [step for step in self.timestamp[1:] if self._in_same_sequence(idx, idx + step)]
        frames = [main, *(self._seen_from(main, self._frame(idx, step)) for step in steps)]
        return main | {key: np.concatenate([frame[key] for frame in frames]) for key in POINT_KEYS if key in main}

    def _frame(self, idx: int, step: int) -> Sample:
        frame = super().get_data(idx + step)
        if self.timing_embedding:
            frame["strength"] = np.pad(frame["strength"], ((0, 0), (0, 1)), constant_values=step)
        return frame

    def _in_same_sequence(self, idx: int, other: int) -> bool:
        if not 0 <= other < len(self.data_list):
            return False
        return os.path.dirname(self.data_list[other]) == os.path.dirname(self.data_list[idx])

    def _seen_from(self, main: Sample, frame: Sample) -> Sample:
        motion = np.linalg.solve(main["pose"], frame["pose"])
        frame["coord"] = (frame["coord"] @ motion[:3, :3].T + motion[:3, 3]).astype(main["coord"].dtype)
        if not self.reference_label:
            frame["segment"] = np.full_like(frame["segment"], self.ignore_index)
        return frame


def _with_blank_features(sample: Sample, keeps_strength: bool) -> Sample:
    if not keeps_strength:
        del sample["strength"]
    return sample | {key: np.zeros(sample["coord"].shape, dtype=np.float32) for key in ("color", "normal")}


@DATASETS.register_module()
class SemanticKITTIColorNormalDataset(SemanticKITTIDataset):
    """With zeros for `color` and `normal` in place of `strength`, for a backbone that was trained indoors."""

    def get_data(self, idx: int) -> Sample:
        return _with_blank_features(super().get_data(idx), keeps_strength=False)


@DATASETS.register_module()
class NuScenesColorNormalDataset(NuScenesDataset):
    """With zeros for `color` and `normal` in place of `strength`, for a backbone that was trained indoors."""

    def get_data(self, idx: int) -> Sample:
        return _with_blank_features(super().get_data(idx), keeps_strength=False)


@DATASETS.register_module()
class WaymoColorNormalDataset(WaymoDataset):
    """With zeros for `color` and `normal`, for a backbone that was trained indoors."""

    def get_data(self, idx: int) -> Sample:
        return _with_blank_features(super().get_data(idx), keeps_strength=True)
