"""The pictures that a test of segmentation leaves beside its numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pimm.evaluation.class_report import ClassReport
from pimm.tasks.points.drawing import ERROR_LEGEND, draw_confusion, draw_errors, stacked, with_legend
from pimm.utils.fs import write_atomically
from pimm.writers import media

_DRAWN_POINTS = 2_000_000
_FEWEST_POINTS_A_CLOUD = 500
_MOST_POINTS_A_CLOUD = 100_000
_DRAWN_SCANS = 4
_SIDE = 640


class Outcome(NamedTuple):
    """Some points of a tested cloud. Negative labels are none."""

    scan: str
    coord: np.ndarray
    labels: np.ndarray
    prediction: np.ndarray

    def thinned(self, clouds: int) -> "Outcome":
        """With its share of the points that are kept of that many clouds."""
        most = int(np.clip(_DRAWN_POINTS // clouds, _FEWEST_POINTS_A_CLOUD, _MOST_POINTS_A_CLOUD))
        rows = np.arange(0, len(self.coord), -(-len(self.coord) // most))
        return Outcome(self.scan, self.coord[rows], self.labels[rows], self.prediction[rows])


def write_confusion(folder: Path, report: ClassReport) -> None:
    """`confusion.csv` and `confusion.png`, if any point had a label."""
    if report.confusion is not None and report.confusion.any():
        write_atomically(folder / "confusion.csv", report.confusion_csv().encode())
        write_atomically(folder / "confusion.png", media.png(draw_confusion(report.confusion.numpy(), report.names())))


def write_errors(folder: Path, outcomes: Sequence[Outcome]) -> None:
    """`errors.png`: the first few scans from above, each put together from its tiles."""
    pictures = []
    for scan in sorted({outcome.scan for outcome in outcomes})[:_DRAWN_SCANS]:
        parts = [outcome[1:] for outcome in outcomes if outcome.scan == scan]
        coord, labels, prediction = (np.concatenate(column) for column in zip(*parts, strict=True))
        pictures.append(with_legend(draw_errors(coord, labels, prediction, _SIDE), ERROR_LEGEND, scan))
    if pictures:
        write_atomically(folder / "errors.png", media.png(stacked(pictures)))
