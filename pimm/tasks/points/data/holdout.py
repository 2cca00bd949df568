"""Sets whole areas of the training scans aside for validation."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pimm.tasks.points.data.summary import Summary
from pimm.utils.errors import ConfigError

#: Rectangles in x and y, by the name of their file.
Areas = dict[str, list[list[float]]]

_MOST_AREAS = 8
_FEWEST_AREA_POINTS = 10_000
#: A file with at most this share of the points to hold out is held out whole, or not at all.
_WHOLE_FILE_SHARE = 0.6
#: The gap between an area and the training points is this share of its shorter side, up to this many point spacings.
_GAP_SHARE = 0.1
_GAP_SPACINGS = 50


class _Candidate(NamedTuple):
    file: str
    box: list[float]
    #: How many points of each class it holds.
    counts: np.ndarray


def choose_areas(summaries: Mapping[str, Summary], classes: Collection[int], share: float) -> Areas:
    """Areas with about `share` of the labelled points, whose mix of `classes` is nearest to that of the whole.

    Without `classes`, all points count alike.
    """
    counts = {name: _class_counts(summary, classes) for name, summary in summaries.items()}
    totals = np.sum([blocks.sum(axis=0) for blocks in counts.values()], axis=0)
    target = share * totals.sum()
    candidates = [
        candidate
        for name, summary in summaries.items()
        for candidate in _candidates(name, np.array(summary.boxes), counts[name], target)
        if 0 < candidate.counts.sum() <= max(0.5, share) * totals.sum()
    ]
    if not candidates:
        raise ConfigError(f"holdout={share}: the scans have too few labelled points to spare any. Set holdout=0.")

    areas: Areas = {}
    for place in _balanced_choice(np.array([candidate.counts for candidate in candidates]), totals, target):
        areas.setdefault(candidates[place].file, []).append(candidates[place].box)
    return areas


def with_gaps(areas: Areas, summaries: Mapping[str, Summary], spacing: float) -> Areas:
    """What training must leave out: each area and a gap around it, in every file that covers that place."""
    extents = {name: _union(np.array(summary.boxes)) for name, summary in summaries.items()}
    on_map = [name for name, summary in summaries.items() if summary.is_georeferenced]
    excluded: Areas = {}
    for name, boxes in areas.items():
        for low_x, low_y, high_x, high_y in boxes:
            gap = min(_GAP_SHARE * min(high_x - low_x, high_y - low_y), _GAP_SPACINGS * spacing)
            grown = [low_x - gap, low_y - gap, high_x + gap, high_y + gap]
            for other in on_map if name in on_map else [name]:
                if _intersect(grown, extents[other]):
                    excluded.setdefault(other, []).append(grown)
    return excluded


def _class_counts(summary: Summary, classes: Collection[int]) -> np.ndarray:
    """(blocks, classes)"""
    stored = np.array(summary.counts)
    if not classes:
        return stored.sum(axis=1, keepdims=True)
    columns = dict(zip(summary.codes or (), stored.T, strict=True))
    return np.column_stack([columns.get(code, np.zeros(len(stored), int)) for code in classes])


def _candidates(name: str, boxes: np.ndarray, counts: np.ndarray, target: float) -> list[_Candidate]:
    """The file in equal rectangles of about the size of one area."""
    parts = 1
    if counts.sum() > _WHOLE_FILE_SHARE * target:
        area_points = target / np.clip(target // _FEWEST_AREA_POINTS, 1, _MOST_AREAS)
        parts = int(np.clip(2 ** np.round(np.log2(counts.sum() / area_points)), 1, len(boxes)))
    return [
        _Candidate(name, _union(part_boxes), part_counts.sum(axis=0))
        for part_boxes, part_counts in zip(np.split(boxes, parts), np.split(counts, parts), strict=True)
    ]


def _balanced_choice(counts: np.ndarray, totals: np.ndarray, target: float) -> list[int]:
    """Greedily, the rows of `counts` (candidates, classes) that take most nearly the same share of every class."""
    counts = counts[:, totals > 0]
    totals = totals[totals > 0]
    held = np.zeros(len(totals))
    chosen: list[int] = []
    while len(chosen) < len(counts):
        trials = held + counts
        overall = trials.sum(axis=1, keepdims=True) / totals.sum()
        imbalance = np.square(trials / totals / overall - 1).sum(axis=1)
        imbalance[chosen] = np.inf
        best = int(imbalance.argmin())
        if chosen and abs(trials[best].sum() - target) >= abs(held.sum() - target):
            break
        chosen.append(best)
        held = trials[best]
    return sorted(chosen)


def _union(boxes: np.ndarray) -> list[float]:
    """A hair wider than the boxes, so that rounding in a change of units loses no point on an edge."""
    low = boxes[:, :2].min(axis=0)
    high = boxes[:, 2:].max(axis=0)
    hair = 1e-6 * (high - low).max()
    return [*(low - hair).tolist(), *(high + hair).tolist()]


def _intersect(first: list[float], second: list[float]) -> bool:
    return all(first[axis] <= second[axis + 2] and second[axis] <= first[axis + 2] for axis in (0, 1))
