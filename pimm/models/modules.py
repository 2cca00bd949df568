"""The base classes of modules over a `Point`, at Pointcept's path."""

from pimm.tasks.points.models.point import PointModule, PointSequential

__all__ = ["PointModule", "PointSequential"]
