"""A batch of point clouds, and modules over it."""

from pimm.tasks.points.models.point import (
    Point,
    PointModule,
    PointSequential,
    batch2offset,
    bincount2offset,
    offset2batch,
    offset2bincount,
)

__all__ = [
    "Point",
    "PointModule",
    "PointSequential",
    "batch2offset",
    "bincount2offset",
    "offset2batch",
    "offset2bincount",
]
