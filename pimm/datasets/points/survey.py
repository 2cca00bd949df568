"""Finds the classes, the features and a voxel size for a folder of scans."""

from pimm.tasks.points.data.survey import survey

__all__ = ["survey"]
