"""Validation of semantic segmentation."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.protocol import sample_name
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.engines.hooks.every_n import warn_if_never_due
from pimm.evaluation.class_report import ClassReport
from pimm.evaluation.loop import loss_of
from pimm.tasks.points.models.point import cloud_index
from pimm.tasks.points.transforms.points import checked_inverse
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class SemSegEvaluator(Evaluator):
    """Scores `seg_logits` against `segment`, or through `inverse` against `origin_segment`. Selects on `mIoU`.

    It runs after each round or, with `every_n_steps`, at those steps instead. Every cloud counts once.
    """

    metric, amp = "mIoU", False

    def __init__(
        self, write_cls_iou: bool = False, every_n_steps: int = 0, select_best: bool = True, is_ema: bool = False
    ) -> None:
        if every_n_steps < 0:
            raise ConfigError(f"every_n_steps={every_n_steps} must be at least 0, which means after each round.")
        self.write_cls_iou = write_cls_iou
        self.every_n_steps = every_n_steps
        self.select_best = select_best
        self.is_ema = is_ema

    def check_setup(self) -> None:
        super().check_setup()
        if self.trainer.cfg.evaluate:
            self.report = ClassReport(self.trainer.cfg.data)  # Checks `data.names`.
            warn_if_never_due(self, "every_n_steps", self.every_n_steps)

    def after_step(self) -> None:
        if self.every_n_steps and self.trainer.global_step % self.every_n_steps == 0:
            self.publish(f"step {self.trainer.global_step}")

    def after_epoch(self) -> None:
        if not self.every_n_steps:
            super().after_epoch()

    def rehearse(self) -> None:
        if self.every_n_steps:
            self.publish(f"step {self.trainer.global_step}")

    def validate(self) -> dict[str, float]:
        figures, self.report = self.evaluate()
        rows = self.report.rows() if self.write_cls_iou else []
        by_class = {f"val/cls_{number}-{name} IoU": iou for number, name, iou, _, _ in rows}
        return {f"val/{name}": value for name, value in figures.items()} | by_class

    def describe(self, when: str, values: Mapping[str, float]) -> list[str]:
        overall = {tag: value for tag, value in values.items() if not tag.startswith("val/cls_")}
        return [*super().describe(when, overall), *self.report.lines()]

    def evaluate(self) -> tuple[dict[str, float], ClassReport]:
        """`loss`, `mIoU`, `mAcc` and `allAcc` over `data.val`, and the classes' own. All ranks call this together."""
        report = ClassReport(self.trainer.cfg.data)

        def score(model: Any, batch: MicroBatch) -> dict[str, Any]:
            outputs = model(dict(batch.data))
            if batch.samples:
                self._score(report, batch, batch.data, outputs)
            return loss_of(outputs, batch)

        scores = self.scores(score, _noting_inverse_ends(self.trainer.val_loader))
        report.join_ranks(self.trainer.parallel.data.all_gather)
        if not report.figures():
            raise ConfigError("data.val has no labelled point. Give it labels, or set evaluate=False.")
        return ({"loss": scores["loss"].mean} if scores else {}) | report.figures(), report

    def _score(self, report: ClassReport, batch: MicroBatch, inputs: Any, outputs: Any) -> None:
        is_full = "inverse" in inputs and "origin_segment" in inputs
        if "seg_logits" not in outputs or not (is_full or "segment" in inputs):
            raise ConfigError("SemSegEvaluator needs 'seg_logits' from the model, and 'segment' in data.val's batches.")
        if "origin_segment" in inputs and not is_full:
            raise ConfigError(
                "data.val has 'origin_segment' but no 'inverse' to reach it by. Give its GridSample "
                "return_inverse=True, and add 'inverse' to Collect's keys."
            )
        logits = outputs["seg_logits"]
        prediction = logits.argmax(dim=1)[_batch_inverse(inputs)] if is_full else logits.argmax(dim=1)
        dataset = getattr(self.trainer.val_loader, "dataset", None)
        source = f"Validation sample {', '.join(sample_name(dataset, index) for index in batch.ids)}"
        report.add(prediction, inputs["origin_segment" if is_full else "segment"], logits.shape[1], source)


def _noting_inverse_ends(loader: Any) -> Any:
    if isinstance(loader, EvalLoader):
        loader = copy.copy(loader)
        loader.collate = partial(_collate_with_ends, loader.collate)
    return loader


def _collate_with_ends(collate: Any, samples: list[Any]) -> Any:
    batch = collate(samples)
    if isinstance(samples[0], Mapping) and "inverse" in samples[0]:
        batch["inverse_offset"] = torch.tensor([len(sample["inverse"]) for sample in samples]).cumsum(0)
    return batch


def _batch_inverse(inputs: Any) -> Tensor:
    """`inverse` counts from the start of each point's own cloud. This counts from the start of the batch."""
    inverse, offset = checked_inverse(inputs["inverse"], "data.val"), inputs.get("offset")
    if offset is None or len(offset) == 1:
        return inverse
    ends = inputs.get("inverse_offset", inputs.get("origin_offset"))
    if ends is None:
        raise ConfigError("Your val_loader joins several clouds, so 'inverse' needs 'origin_offset' beside it.")
    return inverse + torch.cat([offset.new_zeros(1), offset])[cloud_index(ends, len(inverse))]
