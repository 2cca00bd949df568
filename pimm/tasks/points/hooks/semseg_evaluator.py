"""Validation of semantic segmentation."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pimm.datasets.collate import Collate
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.protocol import sample_name
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.evaluation.class_report import ClassReport
from pimm.evaluation.loop import loss_of
from pimm.tasks.points.drawing import draw_confusion
from pimm.tasks.points.hooks.pictures import show_picture
from pimm.tasks.points.models.point import cloud_index
from pimm.tasks.points.transforms.points import checked_inverse
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class SemSegEvaluator(Evaluator):
    """Logs `val/loss`, `val/mIoU`, `val/mAcc` and `val/allAcc`, and a confusion matrix. Selects on `mIoU`.

    It scores `seg_logits` against `segment` or, through `inverse`, against `origin_segment`. Every cloud counts once.

    Args:
        write_cls_iou: Also logs the IoU of each class that occurs.
        every_n_steps: Validates at these steps and the last. With 0, after each round.
        select_best: Whether it chooses `model_best.pth`.
        is_ema: Scores the averaged weights.
    """

    metric = "mIoU"
    amp = False

    def __init__(
        self, write_cls_iou: bool = False, every_n_steps: int = 0, select_best: bool = True, is_ema: bool = False
    ) -> None:
        self.set_period(every_n_steps)
        self.select_best = select_best
        self.is_ema = is_ema
        self.write_cls_iou = write_cls_iou

    def check_setup(self) -> None:
        super().check_setup()
        if self.trainer.cfg.evaluate:
            self.report = ClassReport(self.trainer.cfg.data)  # Checks `data.names`.

    def run(self, when: str) -> None:
        super().run(when)
        if self.trainer.cfg.evaluate and self.trainer.writer is not None and self.report.confusion is not None:
            show_picture(self, "val/confusion", draw_confusion(self.report.confusion.numpy(), self.report.names()))

    def validate(self) -> dict[str, float]:
        metrics, self.report = self.evaluate()
        if self.write_cls_iou:
            rows = [row for row in self.report.rows() if not math.isnan(row.iou)]
            metrics |= {f"cls_{row.number}-{row.name} IoU": row.iou for row in rows}
        return {f"val/{name}": value for name, value in metrics.items()}

    def describe(self, when: str, values: Mapping[str, float]) -> list[str]:
        overall = {tag: value for tag, value in values.items() if not tag.startswith("val/cls_")}
        return [*super().describe(when, overall), *self.report.lines()]

    def evaluate(self) -> tuple[dict[str, float], ClassReport]:
        """`loss`, `mIoU`, `mAcc` and `allAcc` over `data.val`, and the table of classes. Called on all ranks."""
        report = ClassReport(self.trainer.cfg.data)

        def score(model: nn.Module, batch: MicroBatch) -> dict[str, Any]:
            outputs = model(dict(batch.data))
            if batch.samples:
                self._score(report, batch, outputs)
            return loss_of(outputs, batch)

        scores = self.scores(score, _noting_inverse_ends(self.trainer.val_loader))
        report.join_ranks(self.trainer.parallel.data.all_gather)
        if not report.metrics():
            raise ConfigError("data.val has no labelled point. Give it labels, or set evaluate=False.")
        return {name: score.mean for name, score in scores.items()} | report.metrics(), report

    def _score(self, report: ClassReport, batch: MicroBatch, outputs: Mapping[str, Tensor]) -> None:
        inputs = batch.data
        is_full = "inverse" in inputs and "origin_segment" in inputs
        if "seg_logits" not in outputs or not (is_full or "segment" in inputs):
            raise ConfigError("SemSegEvaluator needs 'seg_logits' from the model, and 'segment' in data.val's batches.")
        if "origin_segment" in inputs and not is_full:
            raise ConfigError(
                "data.val has 'origin_segment' but no 'inverse' to reach it by. Give its GridSample "
                "return_inverse=True, and add 'inverse' to Collect's keys."
            )
        logits = outputs["seg_logits"]
        prediction = logits.argmax(dim=1)
        if is_full:
            prediction = prediction[_batch_inverse(inputs)]
        dataset = getattr(self.trainer.val_loader, "dataset", None)
        source = f"Validation sample {', '.join(sample_name(dataset, index) for index in batch.ids)}"
        report.add(prediction, inputs["origin_segment" if is_full else "segment"], logits.shape[1], source)


def _noting_inverse_ends(loader: Any) -> Any:
    if isinstance(loader, EvalLoader):
        loader = copy.copy(loader)
        loader.collate = partial(_collate_with_ends, loader.collate)
    return loader


def _collate_with_ends(collate: Collate, samples: list[Any]) -> Any:
    batch = collate(samples)
    if isinstance(samples[0], Mapping) and "inverse" in samples[0]:
        batch["inverse_offset"] = torch.tensor([len(sample["inverse"]) for sample in samples]).cumsum(0)
    return batch


def _batch_inverse(inputs: Mapping[str, Tensor]) -> Tensor:
    """`inverse` counts from the start of each point's cloud. This counts from the start of the batch."""
    inverse = checked_inverse(inputs["inverse"], "data.val")
    offset = inputs.get("offset")
    if offset is None or len(offset) == 1:
        return inverse
    ends = inputs.get("inverse_offset", inputs.get("origin_offset"))
    if ends is None:
        raise ConfigError("Your val_loader joins several clouds, so 'inverse' needs 'origin_offset' beside it.")
    return inverse + torch.cat([offset.new_zeros(1), offset])[cloud_index(ends, len(inverse))]
