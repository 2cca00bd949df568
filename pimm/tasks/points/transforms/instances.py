"""Prepares the targets of instance segmentation."""

from collections.abc import Sequence

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import Sample, floats, set_per_point


@TRANSFORMS.register_module()
class InstanceParser:
    """Numbers the instances from 0, and adds each point's `instance_centroid` and each instance's `bbox`.

    A row of `bbox` holds the box's centre, its size, an angle of 0, and the class among those that have instances.
    Points without an instance stay ignored. Pointcept makes them instance 0.

    Args:
        segment_ignore_index: The classes that have no instances.
        instance_ignore_index: The id of a point that belongs to none.
    """

    def __init__(self, segment_ignore_index: Sequence[int] = (-1, 0, 1), instance_ignore_index: int = -1) -> None:
        self.segment_ignore_index = list(segment_ignore_index)
        self.instance_ignore_index = instance_ignore_index

    def __call__(self, sample: Sample) -> Sample:
        coord = floats(sample["coord"])
        classes = np.reshape(sample["segment"], -1)
        ids = np.reshape(sample["instance"], -1)
        rows = np.flatnonzero(~np.isin(classes, self.segment_ignore_index) & (ids != self.instance_ignore_index))
        rows = rows[np.argsort(ids[rows], kind="stable")]
        _, starts, numbers, sizes = np.unique(ids[rows], return_index=True, return_inverse=True, return_counts=True)

        members = coord[rows].astype(np.float64)
        centroids = np.add.reduceat(members, starts) / sizes[:, None]
        low = np.minimum.reduceat(members, starts)
        high = np.maximum.reduceat(members, starts)
        first_classes = classes[rows[starts]]
        skipped = np.searchsorted(
            np.unique([label for label in self.segment_ignore_index if label >= 0]), first_classes
        )
        boxes = np.column_stack([(low + high) / 2, high - low, np.zeros(len(starts)), first_classes - skipped])

        sample["instance"] = np.full_like(ids, self.instance_ignore_index)
        sample["instance"][rows] = numbers
        set_per_point(sample, "instance_centroid", np.full_like(coord, self.instance_ignore_index))
        sample["instance_centroid"][rows] = centroids[numbers]
        sample["position_keys"] = [*sample.get("position_keys", ()), "instance_centroid"]
        sample["bbox"] = boxes.astype(coord.dtype)
        return sample
