"""A batch of point clouds, at Pointcept's path."""

from pimm.tasks.points.models.point import Point

__all__ = ["Point"]
