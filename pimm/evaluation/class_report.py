"""Adds up per-class results over batches and ranks, and shows them as a table."""

import csv
import io
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pimm.evaluation.class_counts import class_counts, per_class, summarize
from pimm.utils import comm
from pimm.utils.errors import ConfigError


class ClassReport:
    """Follows `num_classes`, `ignore_index` and `names` in a config's `data`. The logits' width is the fallback."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._names = data.get("names")
        self._ignore_index = data.get("ignore_index", -1)
        self._num_classes = data.get("num_classes")
        self.counts: Tensor | None = None
        if self._names is not None and self._num_classes not in (None, len(self._names)):
            raise ConfigError(f"data.names has {len(self._names)} entries, but data.num_classes={self._num_classes}.")

    def add(self, prediction: Tensor, target: Tensor, logit_width: int, source: str) -> Tensor:
        """Count predicted classes against labels, and return their own counts. `source` names them in errors."""
        if prediction.numel() != target.numel():
            raise ValueError(f"{source}: there are {prediction.numel()} predictions for {target.numel()} labels.")
        try:
            counts = class_counts(prediction, target, self._num_classes or logit_width, self._ignore_index).cpu()
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        self.counts = counts if self.counts is None else self.counts + counts
        return counts

    def join_ranks(self, all_gather: Callable[[Any], list[Any]] = comm.all_gather) -> None:
        """All ranks call this together, once, after their last `add`."""
        parts = [counts for counts in all_gather(self.counts) if counts is not None]
        self.counts = torch.stack(parts).sum(dim=0) if parts else None

    def figures(self) -> dict[str, float]:
        """`mIoU`, `mAcc` and `allAcc`, or nothing if no label was met."""
        return summarize(self.counts, self._ignore_index) if self.counts is not None and self.counts[2].any() else {}

    def rows(self) -> list[tuple[int, str, float, float, int]]:
        """Each class's number, name, IoU, accuracy and count of labels. An ignored class has no row."""
        if self.counts is None:
            return []
        numbers = range(self.counts.shape[1])
        names = numbers if self._names is None else self._names
        if len(names) != len(numbers):
            raise ConfigError(f"data.names has {len(names)} entries, but the model has {len(numbers)} classes.")
        iou, accuracy = (values.tolist() for values in per_class(self.counts))
        rows = zip(numbers, map(str, names), iou, accuracy, self.counts[2].tolist(), strict=True)
        return [row for row in rows if row[0] != self._ignore_index]

    def lines(self) -> list[str]:
        rows = self.rows()
        width = max([len("Class"), *(len(row[1]) for row in rows)])
        body = [f"  {name:<{width}} {iou:>7.4f} {accuracy:>7.4f} {size:>13,}" for _, name, iou, accuracy, size in rows]
        return [f"  {'Class':<{width}} {'IoU':>7} {'Acc':>7} {'Labels':>13}", *body]

    def csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([("class", "name", "iou", "accuracy", "labels"), *self.rows()])
        return text.getvalue()
