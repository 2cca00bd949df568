"""Losses over points and classes, at Pointcept's path."""

from pimm.models.builder import LOSSES
from pimm.tasks.points.models.losses import Criteria, CrossEntropyLoss, DiceLoss, FocalLoss, LovaszLoss, build_criteria

__all__ = ["Criteria", "CrossEntropyLoss", "DiceLoss", "FocalLoss", "LOSSES", "LovaszLoss", "build_criteria"]
