"""Reads `metrics.jsonl` into curves of bounded size, so that memory does not grow with the length of a run.

Neighbouring steps are merged into buckets that keep their mean, their extremes and their count of non-finite values.
So a spike or a NaN at one step in a million still shows.
"""

import codecs
import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pimm.utils.fs import AnyPath, file_size, open_file

_CHUNK_BYTES = 2**20
_BYTES_A_TAG = 2**13  # Each tag has a fixed cost for each chunk, so many tags get larger chunks.
_HELD_BUCKETS = 2048


class Buckets(NamedTuple):
    """Each bucket's first and last step and number of rows, and the number, mean and extremes of its finite values."""

    first: np.ndarray
    last: np.ndarray
    rows: np.ndarray
    finite: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Point(NamedTuple):
    step: int
    value: float


class Curve:
    """One tag of one run. `last`, `lowest`, `highest` and the counts are exact, however the steps were merged."""

    def __init__(self) -> None:
        self.last = Point(-(2**63), math.nan)
        self.lowest: Point | None = None
        self.highest: Point | None = None
        self.nonfinite = 0
        self.first_nonfinite: int | None = None
        self._parts: list[Buckets] = []

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        is_finite = np.isfinite(values)
        values = np.where(is_finite, values, np.nan)
        if (end := Point(int(steps[-1]), float(values[-1]))).step >= self.last.step:
            self.last = end
        if is_finite.any():
            low = Point(int(steps[np.nanargmin(values)]), float(np.nanmin(values)))
            high = Point(int(steps[np.nanargmax(values)]), float(np.nanmax(values)))
            self.lowest = min(self.lowest or low, low, key=lambda point: (point.value, point.step))
            self.highest = min(self.highest or high, high, key=lambda point: (-point.value, point.step))
        if len(bad := steps[~is_finite]):
            first = int(bad.min())
            self.first_nonfinite = first if self.first_nonfinite is None else min(first, self.first_nonfinite)
            self.nonfinite += len(bad)
        self._parts.append(Buckets(steps, steps, np.ones(len(steps)), is_finite * 1.0, values, values, values))
        if sum(len(part.first) for part in self._parts) > 2 * _HELD_BUCKETS:
            self._parts = [self.buckets(_HELD_BUCKETS)]

    def buckets(self, limit: int) -> Buckets:
        """At most `limit` buckets, in the order of their steps. Short curves stay as they were logged."""
        table = np.concatenate(self._parts, axis=1)
        held = Buckets(*table[:, np.argsort(table[0], kind="stable")])
        if len(held.first) <= limit:
            return held
        # Widths are powers of two, so that a bucket made earlier lies wholly within one made later.
        width = 2.0 ** math.ceil(math.log2(max((held.last.max() - held.first[0]) / (limit - 2), 1)))
        is_start = np.diff(held.first // width, prepend=-np.inf) > 0
        starts = np.flatnonzero(is_start)
        finite = np.add.reduceat(held.finite, starts)
        shares = held.finite / np.maximum(finite, 1)[np.cumsum(is_start) - 1]
        low = np.fmin.reduceat(held.low, starts)
        high = np.fmax.reduceat(held.high, starts)
        with np.errstate(over="ignore"):
            mean = np.add.reduceat(np.nan_to_num(held.mean) * shares, starts).clip(low, high)
        last = np.maximum.reduceat(held.last, starts)
        rows = np.add.reduceat(held.rows, starts)
        return Buckets(held.first[starts], last, rows, finite, mean, low, high)


@dataclass
class Metrics:
    """`unreadable` counts the lines that are no row of numbers. A last line without its end is `is_torn` instead."""

    curves: dict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))
    unreadable: int = 0
    first_unreadable: int | None = None
    is_torn: bool = False


def read_metrics(path: AnyPath) -> Metrics:
    """The file as it stands at the call. A run may go on writing to it."""
    metrics = Metrics()
    done = 0
    with open_file(path) as file:
        left = file_size(path)
        while left > 0 and (lines := file.readlines(max(_CHUNK_BYTES, _BYTES_A_TAG * len(metrics.curves)))):
            left -= sum(map(len, lines))
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
            for tags, table in _tables(lines, done, metrics):
                steps = table[:, tags.index("step")]
                for column, tag in enumerate(tags):
                    if tag != "step":
                        metrics.curves[tag].add(steps, table[:, column])
            done += len(lines)
            if not lines[-1].endswith(b"\n"):
                break  # What a running job writes next is the rest of that line.
    metrics.curves = dict(metrics.curves)
    return metrics


_Tables = list[tuple[tuple[str, ...], np.ndarray]]


def _tables(lines: list[bytes], done: int, metrics: Metrics) -> _Tables:
    """All lines in one call of the parser. Only where that fails are they halved, down to the line at fault."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return _by_tags(json.loads((b"[" + b",".join(line for line in lines if not line.isspace()) + b"]").decode()))
    if len(lines) > 1:
        half = len(lines) // 2
        return _tables(lines[:half], done, metrics) + _tables(lines[half:], done + half, metrics)
    if lines[0].endswith(b"\n"):
        metrics.unreadable += 1
        metrics.first_unreadable = metrics.first_unreadable or done + 1
    else:
        metrics.is_torn = True
    return []


def _by_tags(rows: list[Any]) -> _Tables:
    """One table for each set of tags that occurs. `null` becomes NaN."""
    groups: dict[tuple[str, ...], list[Any]] = defaultdict(list)
    for row in rows:
        groups[tuple(row)] += row.values()
    tables = [(tags, np.fromiter(values, float).reshape(-1, len(tags))) for tags, values in groups.items()]
    if not all((abs(table[:, tags.index("step")]) < 2**53).all() for tags, table in tables):
        raise ValueError("A step is not a number.")
    return tables
