"""Validation of a classifier."""

from typing import Any

import torch

from pimm.datasets.evaluation import batches_of
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.metrics import class_counts, summarize


@HOOKS.register_module()
class ClsEvaluator(HookBase):
    """Scores `cls_logits` against `category` after each round, counting every sample once. Selects on `allAcc`."""

    evaluates = True

    def __init__(self, select_best: bool = True, is_ema: bool = False) -> None:
        self.select_best = select_best
        self.is_ema = is_ema

    def check_setup(self) -> None:
        if not self.trainer.cfg.evaluate:
            self.select_best = False
        elif self.trainer.val_loader is None:
            raise ConfigError("there is no data.val to evaluate. Add it, or set evaluate=False.")
        elif self.is_ema and self.trainer.ema is None:
            raise ConfigError("is_ema=True needs averaged weights. Add dict(type='ModelEMA') to hooks.")

    def after_epoch(self) -> None:
        trainer = self.trainer
        if not trainer.cfg.evaluate:
            return
        figures = self.evaluate()
        trainer.log({f"val/{name}": value for name, value in figures.items()})
        shown = " ".join(f"val/{name}: {value:.4f}" for name, value in figures.items())
        trainer.logger.info(f"Val: [{trainer.epoch + 1}/{trainer.max_epoch or '?'}] {shown}")
        if self.select_best:
            trainer.report_metric("allAcc", figures["allAcc"])

    def evaluate(self) -> dict[str, float]:
        """`loss`, `mIoU`, `mAcc` and `allAcc` over all of `data.val`. All ranks call this together."""
        trainer, data = self.trainer, self.trainer.cfg.data
        counts: Any = 0
        loss = torch.zeros(2, dtype=torch.float64)
        with trainer.evaluating(self.is_ema) as model:
            for batch in batches_of(trainer.val_loader):
                inputs = trainer.to_device(batch.data)
                outputs = model(inputs)
                if "cls_logits" not in outputs or "category" not in inputs:
                    raise KeyError("ClsEvaluator needs 'cls_logits' from the model and 'category' in the batch.")
                logits, classes = outputs["cls_logits"], data.get("num_classes") or outputs["cls_logits"].shape[1]
                own = class_counts(logits.argmax(1), inputs["category"], classes, data.get("ignore_index", -1))
                counts = counts + own.cpu() * bool(batch.samples)
                if batch.samples and "loss" in outputs and (weight := float(outputs.get("loss_count", batch.samples))):
                    loss += torch.tensor([float(outputs["loss"]) * weight, weight], dtype=torch.float64)
        if not isinstance(counts, torch.Tensor):
            raise ConfigError("data.val gave no batch.")
        total, weight = comm.all_reduce(loss).tolist()
        return ({"loss": total / weight} if weight else {}) | summarize(comm.all_reduce(counts))
