"""Validates a language model: its loss, and how often it would give exactly the right answer."""

import torch

from pimm.datasets.evaluation import batches_of
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.engines.inference import wants_ema
from pimm.utils import comm
from pimm.utils.errors import ConfigError


@HOOKS.register_module()
class AnswerEvaluator(HookBase):
    """After each round, logs `val/loss` per supervised token and `val/answer_accuracy` on `data.val`.

    A sample is right if every supervised token is the model's first choice, which is when greedy decoding would give
    the answer and stop. The model counts those in its outputs `answers` and `correct_answers`; without them there is
    only the loss. `metric`, "loss" or "answer_accuracy", chooses the best checkpoint.
    """

    evaluates = True

    def __init__(self, metric: str = "loss", select_best: bool = True, is_ema: bool = False) -> None:
        if metric not in ("loss", "answer_accuracy"):
            raise ConfigError(f"metric={metric!r} must be 'loss' or 'answer_accuracy'.")
        self.metric, self.select_best, self.is_ema = metric, select_best, is_ema

    def check_setup(self) -> None:
        if not self.trainer.cfg.evaluate:
            self.select_best = False
        elif self.trainer.val_loader is None:
            raise ConfigError("there is no data.val to evaluate. Add it, or set evaluate=False.")
        else:
            wants_ema(self.trainer, self.is_ema)

    def after_epoch(self) -> None:
        trainer = self.trainer
        if not trainer.cfg.evaluate:
            return
        sums = torch.zeros(4, dtype=torch.float64, device=trainer.device)
        with trainer.evaluating(ema=self.is_ema) as model:
            for batch in batches_of(trainer.val_loader):
                outputs = model(trainer.to_device(batch.data))
                if batch.samples:
                    count = torch.as_tensor(outputs.get("loss_count", batch.samples)).reshape(()).to(sums)
                    sums[0] += torch.where(count > 0, outputs["loss"].reshape(()) * count, 0)
                    sums[1] += count
                    sums[2] += outputs.get("correct_answers", 0)
                    sums[3] += outputs.get("answers", 0)
        loss, count, correct, answers = comm.all_reduce(sums).tolist()
        figures = {name: a / b for name, a, b in (("loss", loss, count), ("answer_accuracy", correct, answers)) if b}
        if self.metric not in figures:
            raise ConfigError(f"data.val gives no {self.metric}: it has no supervised token, or the model no count.")
        trainer.log({f"val/{name}": value for name, value in figures.items()})
        shown = " ".join(f"val/{name}: {value:.4f}" for name, value in figures.items())
        trainer.logger.info(f"Val: [{trainer.epoch + 1}/{trainer.max_epoch or '?'}] {shown}")
        if self.select_best:
            trainer.report_metric(self.metric, figures[self.metric], higher_is_better=self.metric != "loss")
