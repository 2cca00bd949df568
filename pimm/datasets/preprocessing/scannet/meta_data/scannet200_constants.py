"""ScanNet's classes, at Pointcept's path."""

from pimm.tasks.points.data.labels import CLASS_LABELS_20, CLASS_LABELS_200, VALID_CLASS_IDS_20, VALID_CLASS_IDS_200

__all__ = ["CLASS_LABELS_20", "CLASS_LABELS_200", "VALID_CLASS_IDS_20", "VALID_CLASS_IDS_200"]
