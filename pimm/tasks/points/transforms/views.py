"""Cuts a cloud into the views that self-distillation compares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.datasets.compose import Compose
from pimm.tasks.points.transforms.points import Sample, checked_numbers, describe, far_origin
from pimm.tasks.points.transforms.subsets import nearest_rows
from pimm.utils.errors import ConfigError

Transforms = Sequence[Mapping[str, Any] | Callable[[Sample], Sample]] | None


@TRANSFORMS.register_module()
class MultiViewGenerator:
    """Adds `global_<key>` and `local_<key>` for each of `view_keys`, with `global_offset` and `local_offset`.

    A view is the points nearest to a centre. The first global view is the principal one. The others, and the local
    views, are centred on its points.

    Args:
        global_view_num, local_view_num: How many views of each kind.
        global_view_scale: The range of a global view's share of the points, and `local_view_scale` of a local one's.
        global_shared_transform: Applied once, before the global views are cut.
        global_transform: Applied to each global view, and `local_transform` to each local one.
        max_size: The shares are of at most this many points.
        center_height_scale: The range of heights, as shares of the cloud's, in which the principal view is centred.
        shared_global_view: All global views hold the principal one's points.
        view_keys: What the views carry. `origin_coord`, a copy of `coord`, pairs their points.
    """

    def __init__(
        self,
        global_view_num: int = 2,
        global_view_scale: Sequence[float] = (0.4, 1.0),
        local_view_num: int = 4,
        local_view_scale: Sequence[float] = (0.1, 0.4),
        global_shared_transform: Transforms = None,
        global_transform: Transforms = None,
        local_transform: Transforms = None,
        max_size: int = 65536,
        center_height_scale: Sequence[float] = (0, 1),
        shared_global_view: bool = False,
        view_keys: Sequence[str] = ("coord", "origin_coord", "color", "normal"),
    ) -> None:
        if "coord" not in view_keys or global_view_num < 1 or local_view_num < 0 or max_size < 1:
            raise ConfigError("view_keys must hold 'coord', and global_view_num and max_size must be at least 1.")
        self.global_view_num = global_view_num
        self.local_view_num = local_view_num
        self.global_view_scale = checked_numbers("global_view_scale", global_view_scale, (2,), "[low, high]")
        self.local_view_scale = checked_numbers("local_view_scale", local_view_scale, (2,), "[low, high]")
        self.center_height_scale = checked_numbers("center_height_scale", center_height_scale, (2,), "[low, high]")
        self.global_shared_transform = Compose(global_shared_transform)
        self.global_transform = Compose(global_transform)
        self.local_transform = Compose(local_transform)
        self.max_size = max_size
        self.shared_global_view = shared_global_view
        self.view_keys = list(view_keys)

    def __call__(self, sample: Sample) -> Sample:
        cloud = self._viewed_entries(sample)
        coord = cloud["coord"]
        principal = self._view(coord, self._principal_center(coord), self.global_view_scale)
        global_rows = [principal]
        for _ in range(1, self.global_view_num):
            center = np.random.choice(principal)
            global_rows.append(
                principal if self.shared_global_view else self._view(coord, center, self.global_view_scale)
            )

        local_rows = []
        is_covered = np.zeros(len(coord), dtype=bool)
        for _ in range(self.local_view_num):
            if is_covered[principal].all():
                is_covered[:] = False
            center = np.random.choice(principal[~is_covered[principal]])
            local_rows.append(self._view(coord, center, self.local_view_scale))
            is_covered[local_rows[-1]] = True

        sample |= self._joined("global", self.global_shared_transform(cloud), global_rows, self.global_transform)
        sample |= self._joined("local", cloud, local_rows, self.local_transform)
        return sample

    def _viewed_entries(self, sample: Sample) -> Sample:
        if missing := [key for key in self.view_keys if key not in sample]:
            raise ValueError(f"{describe(sample)} has no {missing[0]!r}, which MultiViewGenerator's view_keys name.")
        cloud = {key: sample[key] for key in self.view_keys}
        for key in cloud.keys() & {"coord", "origin_coord"}:
            if (origin := far_origin(cloud[key])) is not None:
                cloud[key] = cloud[key] - origin
        return cloud | {"index_valid_keys": self.view_keys}

    def _principal_center(self, coord: np.ndarray) -> int:
        heights = (coord[:, 2] - coord[:, 2].min()) / (np.ptp(coord[:, 2]) or 1)
        low, high = self.center_height_scale
        distances = np.maximum(low - heights, heights - high).clip(min=0)
        return np.random.choice(np.flatnonzero(distances == distances.min()))

    def _view(self, coord: np.ndarray, center: int, scale: np.ndarray) -> np.ndarray:
        return nearest_rows(coord, center, int(np.random.uniform(*scale) * min(self.max_size, len(coord))))

    def _joined(self, prefix: str, cloud: Sample, views: list[np.ndarray], transform: Compose) -> Sample:
        if not views:
            return {}
        parts = [transform(cloud | {key: cloud[key].take(rows, axis=0) for key in self.view_keys}) for rows in views]
        joined = {f"{prefix}_{key}": np.concatenate([part[key] for part in parts]) for key in self.view_keys}
        return joined | {f"{prefix}_offset": np.cumsum([len(part["coord"]) for part in parts])}
