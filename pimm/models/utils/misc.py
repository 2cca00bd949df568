"""Conversions between offsets, counts and batch indices, at Pointcept's path."""

from pimm.tasks.points.models.point import batch2offset, bincount2offset, off_diagonal, offset2batch, offset2bincount

__all__ = ["batch2offset", "bincount2offset", "off_diagonal", "offset2batch", "offset2bincount"]
