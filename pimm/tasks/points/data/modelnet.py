"""ModelNet40, from the resampled text files of PointNet++."""

import copy
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pimm.datasets.builder import DATASETS
from pimm.tasks.points.data.arrays import checked_cloud
from pimm.tasks.points.data.defaults import DefaultDataset
from pimm.tasks.points.data.folders import file_key, read_lines, split_path
from pimm.tasks.points.transforms.points import Sample
from pimm.utils.errors import ConfigError
from pimm.utils.fs.cache import cache_dir, write_atomically


def farthest_points(coord: np.ndarray, count: int) -> np.ndarray:
    """`count` rows, from row 0 on, each the farthest from those before it."""
    axes = np.ascontiguousarray(coord.T)
    rows = np.zeros(min(count, len(coord)), dtype=np.int64)
    distances = np.full(len(coord), np.inf, dtype=coord.dtype)
    for turn in range(1, len(rows)):
        np.minimum(distances, np.square(axes - axes[:, rows[turn - 1], None]).sum(axis=0), out=distances)
        rows[turn] = distances.argmax()
    return rows


@DATASETS.register_module()
class ModelNetDataset(DefaultDataset):
    """Reads the shapes that `<data_root>/modelnet40_<split>.txt` lists, and keeps `num_points` of each.

    With `test_mode`, an item has a `voting_list`: one view for each entry of `test_cfg.aug_transform`.

    Args:
        class_names: The shapes' folders, in the order of their class numbers.
        uniform_sampling: True keeps the farthest points, and False the first ones.
        save_record: Keeps the chosen points in the cache folder.
        if_color: Adds a `color` of zeros.
    """

    def __init__(
        self,
        split: str = "train",
        data_root: str = "data/modelnet40",
        class_names: Sequence[str] | None = None,
        num_points: int | None = 8192,
        uniform_sampling: bool = True,
        save_record: bool = True,
        if_color: bool = False,
        **kwargs: Any,
    ) -> None:
        self.class_names = list(class_names or ())
        self.num_points = num_points
        self.uniform_sampling = uniform_sampling
        self.save_record = save_record
        self.if_color = if_color
        super().__init__(split, data_root, **kwargs)
        if self.test_mode and self.splitters:
            raise ConfigError("test_cfg takes only aug_transform and post_transform here.")

    def get_data_list(self) -> list[str]:
        listing = split_path(self.data_root, f"modelnet40_{self.split}.txt")
        shapes = [listing.parent / name.rpartition("_")[0] / f"{name}.txt" for name in read_lines(listing)]
        if strange := sorted({shape.parent.name for shape in shapes} - set(self.class_names)):
            raise ConfigError(f"{listing} lists shapes of {', '.join(strange)}, which class_names lacks.")
        return list(map(str, shapes))

    def get_data_name(self, idx: int) -> str:
        return Path(self.sample_id(idx)).stem

    def get_data(self, idx: int) -> Sample:
        path = Path(self.sample_id(idx))
        rows = self._rows(path)
        sample: Sample = checked_cloud({"coord": rows[:, :3], "normal": rows[:, 3:]}, str(path), {})
        if self.if_color:
            sample["color"] = np.zeros_like(sample["coord"])
        return sample | {"category": np.array([self.class_names.index(path.parent.name)]), "name": path.stem}

    def _rows(self, path: Path) -> np.ndarray:
        record = cache_dir("modelnet-v1", f"{file_key(path, self.num_points, self.uniform_sampling)}.npy")
        with suppress(OSError, ValueError, EOFError):  # It is not there yet, or damaged.
            return np.load(record)
        rows = np.loadtxt(read_lines(path), delimiter=",", dtype=np.float32, ndmin=2)
        if self.num_points is not None and self.uniform_sampling:
            rows = rows[farthest_points(rows[:, :3], self.num_points)]
        rows = rows[: self.num_points]
        if self.save_record:
            file = io.BytesIO()
            np.save(file, rows)
            write_atomically(record, file.getvalue())
        return rows

    def prepare_test_data(self, idx: int) -> Sample:
        sample = self.get_data(idx)
        whole = {"name": sample["name"], "category": sample.pop("category")}
        sample = self.transform(sample)
        views = [self.post_transform(view(copy.deepcopy(sample))) for view in self.aug_transform]
        return whole | {"voting_list": views}
