"""Transforms map a sample dict to a sample dict. A point cloud holds NumPy arrays with one row per point.

None of them writes into the arrays that it is given, so a dataset may keep its clouds in memory.
"""

from pimm.datasets.builder import TRANSFORMS
from pimm.datasets.transform.color import ChromaticAutoContrast, ChromaticJitter, ChromaticTranslation, NormalizeColor
from pimm.datasets.transform.compose import Compose
from pimm.datasets.transform.elastic import ElasticDistortion
from pimm.datasets.transform.entries import Collect, Copy, ToTensor, Update
from pimm.datasets.transform.features import LogTransform, RandomColorDrop, RandomDropColor, RandomDropNormal
from pimm.datasets.transform.geometry import (
    CenterShift,
    NormalizeCoord,
    PointClip,
    RandomFlip,
    RandomJitter,
    RandomRotate,
    RandomRotateTargetAngle,
    RandomScale,
    RandomShift,
)
from pimm.datasets.transform.grid import GridSample
from pimm.datasets.transform.points import select_points
from pimm.datasets.transform.subsets import RandomDropout, ShufflePoint, SphereCrop

__all__ = [
    "TRANSFORMS",
    "CenterShift",
    "ChromaticAutoContrast",
    "ChromaticJitter",
    "ChromaticTranslation",
    "Collect",
    "Compose",
    "Copy",
    "ElasticDistortion",
    "GridSample",
    "LogTransform",
    "NormalizeColor",
    "NormalizeCoord",
    "PointClip",
    "RandomColorDrop",
    "RandomDropColor",
    "RandomDropNormal",
    "RandomDropout",
    "RandomFlip",
    "RandomJitter",
    "RandomRotate",
    "RandomRotateTargetAngle",
    "RandomScale",
    "RandomShift",
    "ShufflePoint",
    "SphereCrop",
    "ToTensor",
    "Update",
    "select_points",
]
