"""Transforms that drop or reorder points."""

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import Sample, chance, checked_share, per_column, select_points, with_sampled
from pimm.utils.errors import ConfigError


@TRANSFORMS.register_module()
class ShufflePoint:
    """Permutes the points."""

    def __call__(self, sample: Sample) -> Sample:
        if "coord" not in sample:
            return sample
        return select_points(sample, np.random.permutation(len(sample["coord"])))


@TRANSFORMS.register_module()
class RandomDropout:
    """With chance `dropout_application_ratio`, removes a share `dropout_ratio` of the points. One always stays."""

    def __init__(self, dropout_ratio: float = 0.2, dropout_application_ratio: float = 0.5) -> None:
        self.dropout_ratio = checked_share("dropout_ratio", dropout_ratio)
        self.dropout_application_ratio = checked_share("dropout_application_ratio", dropout_application_ratio)

    def __call__(self, sample: Sample) -> Sample:
        if "coord" not in sample or not chance(self.dropout_application_ratio):
            return sample
        size = len(sample["coord"])
        rows = _smallest(np.random.random(size), int(size * (1 - self.dropout_ratio)))
        return select_points(sample, with_sampled(sample, rows))


@TRANSFORMS.register_module()
class SphereCrop:
    """Keeps the `point_max` points, or the share `sample_rate` of them, that lie nearest to one point.

    That point is random, or with `mode="center"` the one at the middle index. `mode="all"`, for `test_cfg.crop`,
    returns a list of crops that together cover every point.
    """

    def __init__(self, point_max: int = 80000, sample_rate: float | None = None, mode: str = "random") -> None:
        if mode not in ("random", "center", "all"):
            raise ConfigError(f"mode={mode!r} must be 'random', 'center' or 'all'.")
        if point_max < 1:
            raise ConfigError(f"point_max={point_max} must be at least 1.")
        self.point_max = point_max
        self.sample_rate = None if sample_rate is None else checked_share("sample_rate", sample_rate)
        self.mode = mode

    def __call__(self, sample: Sample) -> Sample | list[Sample]:
        if "coord" not in sample:
            return sample
        coord = sample["coord"]
        count = self.point_max if self.sample_rate is None else int(self.sample_rate * len(coord))
        if self.mode == "all":
            return _cover(sample, count)
        if len(coord) <= count:
            return sample
        center = np.random.randint(len(coord)) if self.mode == "random" else len(coord) // 2
        return select_points(sample, nearest_rows(coord, center, count))


def _cover(sample: Sample, count: int) -> list[Sample]:
    crops = []
    covered = np.zeros(len(sample["coord"]), dtype=bool)
    while not covered.all():
        rows = nearest_rows(sample["coord"], int(covered.argmin()), count)
        covered[rows] = True
        crops.append(select_points(sample, rows))
    return crops


def nearest_rows(coord: np.ndarray, center: int, count: int) -> np.ndarray:
    """The rows of the `count` points, and at least one, that lie nearest to the point `center`."""
    apart = per_column(np.subtract, coord, coord[center])
    distances = np.einsum("ij,ij->i", apart, apart)
    distances[center] = -1  # The centre belongs to its crop, however many points coincide with it.
    return _smallest(distances, count)


def _smallest(values: np.ndarray, count: int) -> np.ndarray:
    """The rows of the `count` smallest values (at least one), in their order. Ties go to the earlier row."""
    count = min(max(count, 1), len(values))
    limit = np.partition(values, count - 1)[count - 1]
    chosen = values < limit
    chosen[np.flatnonzero(values == limit)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
