"""ScanNet's average precision of predicted instances."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

#: The first nine are those of mAP. Each is the very number that ScanNet's script compares with.
THRESHOLDS = (*np.arange(0.5, 0.95, 0.05).tolist(), 0.25)


class Proposals(NamedTuple):
    #: (P, N), with ones at each instance's points.
    masks: "csr_matrix"
    classes: np.ndarray
    scores: np.ndarray


class Matches(NamedTuple):
    """One class in one cloud."""

    label: int
    #: How many true instances there are to find.
    instances: int
    #: For each threshold: each counted prediction's score, and whether it is a true positive.
    entries: list[list[tuple[float, bool]]]


class ClassPrecision(NamedTuple):
    label: int
    mean: float
    at_50: float
    at_25: float
    instances: int


def match_cloud(
    proposals: Proposals,
    segment: np.ndarray,
    instance: np.ndarray,
    ignored_classes: Collection[int],
    ignored_id: int,
    min_points: int,
) -> list[Matches]:
    """Predictions under `min_points` are dropped, and true instances under that are neither sought nor held against."""
    from scipy.sparse import csr_matrix

    ids, firsts, members, true_sizes = np.unique(instance, return_index=True, return_inverse=True, return_counts=True)
    true_classes = segment[firsts]
    is_true = (ids != ignored_id) & ~np.isin(true_classes, list(ignored_classes))
    sizes = np.asarray(proposals.masks.sum(axis=1)).reshape(-1)
    is_counted = (sizes >= max(min_points, 1)) & ~np.isin(proposals.classes, list(ignored_classes))
    void = proposals.masks @ np.isin(segment, list(ignored_classes)).astype(np.int64)
    points = np.arange(len(instance))
    shared = proposals.masks @ csr_matrix((np.ones_like(points), (points, members)), shape=(len(points), len(ids)))

    matches = []
    for label in np.union1d(true_classes[is_true], proposals.classes[is_counted]).tolist():
        predicted = np.flatnonzero(is_counted & (proposals.classes == label))
        true = np.flatnonzero(is_true & (true_classes == label))
        overlap = shared[predicted][:, true].toarray()
        iou = overlap / (sizes[predicted, None] + true_sizes[true] - overlap)
        is_small = true_sizes[true] < min_points
        excused = (void[predicted] + overlap[:, is_small].sum(axis=1)) / sizes[predicted]
        scores = proposals.scores[predicted]
        entries = [_entries(iou > threshold, is_small, excused > threshold, scores) for threshold in THRESHOLDS]
        matches.append(Matches(int(label), int((~is_small).sum()), entries))
    return matches


def _entries(
    is_match: np.ndarray, is_small: np.ndarray, is_excused: np.ndarray, scores: np.ndarray
) -> list[tuple[float, bool]]:
    """`is_match` is (predictions, true instances)."""
    entries = [(score, False) for score in scores[~is_match.any(axis=1) & ~is_excused].tolist()]
    is_claimed = np.zeros(len(scores), dtype=bool)
    for column in is_match.T[~is_small]:
        candidates = np.flatnonzero(column & ~is_claimed)
        if len(candidates):
            is_claimed[candidates[0]] = True
            best, *others = sorted(scores[candidates].tolist(), reverse=True)
            entries += [(best, True), *((score, False) for score in others)]
    return entries


def precision_by_class(matches: Sequence[Matches]) -> list[ClassPrecision]:
    """Over all clouds. A class without true instances is left out."""
    rows = []
    for label in sorted({match.label for match in matches if match.instances}):
        of_class = [match for match in matches if match.label == label]
        instances = sum(match.instances for match in of_class)
        values = [
            _average_precision([entry for match in of_class for entry in match.entries[place]], instances)
            for place in range(len(THRESHOLDS))
        ]
        rows.append(ClassPrecision(label, math.fsum(values[:-1]) / len(values[:-1]), values[0], values[-1], instances))
    return rows


def mean_precision(rows: Sequence[ClassPrecision]) -> dict[str, float]:
    """`mAP`, `AP50` and `AP25`, or nothing if there was no instance to find."""
    if not rows:
        return {}
    means = np.mean([(row.mean, row.at_50, row.at_25) for row in rows], axis=0).tolist()
    return dict(zip(("mAP", "AP50", "AP25"), means, strict=True))


def _average_precision(entries: list[tuple[float, bool]], instances: int) -> float:
    """The area under precision and recall at each distinct score, by trapezoids from (recall 0, precision 1)."""
    if not entries:
        return 0.0
    scores, is_hit = np.array(sorted(entries, reverse=True)).T
    ends = np.flatnonzero(np.append(np.diff(scores) != 0, True))
    hits = is_hit.cumsum()[ends]
    precision = np.append(1, hits / (ends + 1))
    recall = np.append(0, hits / instances)
    return float((np.diff(recall) * (precision[1:] + precision[:-1]) / 2).sum())
