"""Losses over points and classes."""

from pimm.tasks.points.models.losses import Criteria, CrossEntropyLoss, DiceLoss, FocalLoss, LovaszLoss, build_criteria

__all__ = ["Criteria", "CrossEntropyLoss", "DiceLoss", "FocalLoss", "LovaszLoss", "build_criteria"]
