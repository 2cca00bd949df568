"""Helpers for batches of point clouds, at Pointcept's path."""

from pimm.tasks.points.models.curves import encode
from pimm.tasks.points.models.point import (
    Point,
    batch2offset,
    bincount2offset,
    off_diagonal,
    offset2batch,
    offset2bincount,
)

__all__ = ["Point", "batch2offset", "bincount2offset", "encode", "off_diagonal", "offset2batch", "offset2bincount"]
