"""Transforms map a sample dict to a sample dict. A point cloud holds NumPy arrays with one row per point.

None of them writes into the arrays that it is given, so a dataset may keep its clouds in memory.
"""

from pimm.datasets.builder import TRANSFORMS
from pimm.datasets.compose import Compose
from pimm.tasks.points.transforms.color import (
    ChromaticAutoContrast,
    ChromaticJitter,
    ChromaticTranslation,
    NormalizeColor,
    RandomColorJitter,
)
from pimm.tasks.points.transforms.elastic import ElasticDistortion
from pimm.tasks.points.transforms.entries import Collect, Copy, ToTensor, Update
from pimm.tasks.points.transforms.features import (
    LogTransform,
    NormalizeFeatures,
    RandomColorDrop,
    RandomDropColor,
    RandomDropNormal,
)
from pimm.tasks.points.transforms.geometry import (
    CenterShift,
    MultiplicativeRandomJitter,
    NormalizeCoord,
    PointClip,
    RandomFlip,
    RandomJitter,
    RandomRotate,
    RandomRotateTargetAngle,
    RandomScale,
    RandomShift,
    RobustCenterShift,
)
from pimm.tasks.points.transforms.grid import GridSample
from pimm.tasks.points.transforms.instances import InstanceParser
from pimm.tasks.points.transforms.points import select_points
from pimm.tasks.points.transforms.subsets import RandomDropout, ShufflePoint, SphereCrop
from pimm.tasks.points.transforms.views import MultiViewGenerator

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
    "InstanceParser",
    "LogTransform",
    "MultiViewGenerator",
    "MultiplicativeRandomJitter",
    "NormalizeColor",
    "NormalizeCoord",
    "NormalizeFeatures",
    "PointClip",
    "RandomColorDrop",
    "RandomColorJitter",
    "RandomDropColor",
    "RandomDropNormal",
    "RandomDropout",
    "RandomFlip",
    "RandomJitter",
    "RandomRotate",
    "RandomRotateTargetAngle",
    "RandomScale",
    "RandomShift",
    "RobustCenterShift",
    "ShufflePoint",
    "SphereCrop",
    "ToTensor",
    "Update",
    "select_points",
]
