"""Adds up per-class results over batches and ranks, and shows them as a table."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pimm.evaluation.class_counts import class_counts, counted_pairs, per_class, summarize
from pimm.utils import comm
from pimm.utils.errors import ConfigError

#: With more classes than this, no confusion matrix is kept.
_MOST_CONFUSED_CLASSES = 256


class ClassRow(NamedTuple):
    number: int
    name: str
    #: NaN where the class does not occur.
    iou: float
    accuracy: float
    labels: int


class ClassReport:
    """Follows `num_classes`, `ignore_index` and `names` in a config's `data`. The logits' width is the fallback."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._names = data.get("names")
        self._ignore_index = data.get("ignore_index", -1)
        self._num_classes = data.get("num_classes")
        #: (3, C), as `class_counts` gives them.
        self.counts: Tensor | None = None
        #: (C, C): how often each label, the row, was predicted as each class.
        self.confusion: Tensor | None = None
        if self._names is not None and self._num_classes not in (None, len(self._names)):
            raise ConfigError(f"data.names has {len(self._names)} entries, but data.num_classes={self._num_classes}.")

    def add(self, prediction: Tensor, target: Tensor, logit_width: int, source: str) -> Tensor:
        """Count predicted classes against labels, and return their counts alone. `source` names them in errors."""
        if prediction.numel() != target.numel():
            raise ValueError(f"{source}: there are {prediction.numel()} predictions for {target.numel()} labels.")
        classes = self._num_classes or logit_width
        try:
            prediction, target = counted_pairs(prediction.cpu(), target.cpu(), classes, self._ignore_index)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        counts = class_counts(prediction, target, classes)
        self.counts = _total([self.counts, counts])
        if classes <= _MOST_CONFUSED_CLASSES:
            pairs = torch.bincount(target * classes + prediction, minlength=classes**2)
            self.confusion = _total([self.confusion, pairs.view(classes, classes)])
        return counts

    def join_ranks(self, all_gather: Callable[[Any], list[Any]] = comm.all_gather) -> None:
        """All ranks call this together, once, after their last `add`."""
        parts = all_gather((self.counts, self.confusion))
        self.counts = _total(counts for counts, _ in parts)
        self.confusion = _total(confusion for _, confusion in parts)

    def metrics(self) -> dict[str, float]:
        """`mIoU`, `mAcc` and `allAcc`, or nothing if no label was met."""
        if self.counts is None or not self.counts[2].any():
            return {}
        return summarize(self.counts, self._ignore_index)

    def names(self) -> list[str]:
        """The name of every class, or its number where the config gives no names."""
        if self.counts is None:
            return []
        classes = self.counts.shape[1]
        if self._names is None:
            return [str(number) for number in range(classes)]
        if len(self._names) != classes:
            raise ConfigError(f"data.names has {len(self._names)} entries, but the model has {classes} classes.")
        return [str(name) for name in self._names]

    def rows(self) -> list[ClassRow]:
        """One for each class but the ignored one."""
        if self.counts is None:
            return []
        iou, accuracy = per_class(self.counts)
        return [
            ClassRow(number, name, float(iou[number]), float(accuracy[number]), int(self.counts[2, number]))
            for number, name in enumerate(self.names())
            if number != self._ignore_index
        ]

    def lines(self) -> list[str]:
        """The table for the log."""
        rows = self.rows()
        width = max([len("Class"), *(len(row.name) for row in rows)])
        lines = [f"  {'Class':<{width}} {'IoU':>7} {'Acc':>7} {'Labels':>13}"]
        for row in rows:
            lines.append(f"  {row.name:<{width}} {_shown(row.iou):>7} {_shown(row.accuracy):>7} {row.labels:>13,}")
        return lines

    def csv(self, label_map: Mapping[int, int] | None = None) -> str:
        """The table, with empty cells where a class has no value. `label_map` gives each code of the files a class."""
        header = ["class", "name", "iou", "accuracy", "labels"]
        rows = [["" if isinstance(cell, float) and math.isnan(cell) else cell for cell in row] for row in self.rows()]
        if label_map:
            header.append("codes")
            for row in rows:
                row.append(" ".join(str(code) for code, label in label_map.items() if label == row[0]))
        return csv_text([header, *rows])

    def confusion_csv(self) -> str:
        assert self.confusion is not None
        rows = [[name, *counts] for name, counts in zip(self.names(), self.confusion.tolist(), strict=True)]
        return csv_text([["label \\ predicted", *self.names()], *rows])


def _total(parts: Iterable[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.stack(present).sum(dim=0) if present else None


def _shown(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.4f}"


def csv_text(rows: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_as_text(cell) for cell in row] for row in rows)
    return text.getvalue()


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
