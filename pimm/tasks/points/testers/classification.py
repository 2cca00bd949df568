"""Testers of classifiers."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.engines.build.data import dataset_of
from pimm.engines.test import TESTERS, TesterBase
from pimm.evaluation.class_counts import summarize
from pimm.evaluation.class_report import ClassReport
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed


class _Prediction(NamedTuple):
    sample: int
    category: int


class _Repeat(NamedTuple):
    score: float
    report: ClassReport
    predictions: list[_Prediction]


@TESTERS.register_module()
class ClsTester(TesterBase):
    """Scores `cls_logits` against `category`, and writes `category_pred.npy` in the dataset's order."""

    def test_batch(self, batch: MicroBatch) -> list[_Prediction]:
        return self._score(self.logits(batch.data, "cls_logits"), batch.data, batch)

    def _score(self, logits: Tensor, truth: Mapping[str, Any], batch: MicroBatch) -> list[_Prediction]:
        prediction = logits.argmax(dim=1).cpu()
        if "category" in truth:
            labels = torch.as_tensor(truth["category"]).cpu()
            counts = self.report.add(prediction, labels, logits.shape[1], f"Samples {batch.ids}")
            if self.verbose:
                self.logger.info(f"Test: samples {batch.ids} allAcc: {summarize(counts)['allAcc']:.4f}")
        ids = batch.ids or [0] * len(prediction)
        return [_Prediction(*pair) for pair in zip(ids, prediction.tolist(), strict=True)]

    def finish(self, entries: list[_Prediction]) -> None:
        in_order = sorted(entries, key=lambda entry: entry.sample)
        self.save_prediction("category", [entry.category for entry in in_order])


@TESTERS.register_module()
class ClsVotingTester(ClsTester):
    """Sums the softmax scores of the views in each sample's `voting_list`.

    As Pointcept's, it tests `num_repeat` times with new views, and reports the repeat that is best by `metric`.
    """

    def __init__(self, num_repeat: int = 100, metric: str = "allAcc", **kwargs: Any) -> None:
        if num_repeat < 1 or metric not in ("allAcc", "mAcc"):
            raise ConfigError(f"num_repeat={num_repeat} must be 1 or more, and metric={metric!r} allAcc or mAcc.")
        self.num_repeat = num_repeat
        self.metric = metric
        super().__init__(**kwargs)

    def build_test_loader(self) -> EvalLoader:
        return self.build_whole_sample_loader(dataset_of(self.cfg, "test", self.model))

    def run_pass(self, loader: EvalLoader) -> list[_Prediction]:
        loader = copy.copy(loader)
        repeats = []
        for number in range(1, self.num_repeat + 1):
            loader.seed = derive_seed(self.cfg.seed, "vote", number)
            predictions = super().run_pass(loader)
            metrics = self.report.metrics()
            shown = " ".join(f"{name}: {value:.4f}" for name, value in metrics.items())
            self.logger.info(f"Test: [repeat {number}/{self.num_repeat}] {shown}")
            repeats.append(_Repeat(metrics.get(self.metric, 0), self.report, predictions))
        best = max(repeats, key=lambda repeat: repeat.score)
        self.report = best.report
        return best.predictions

    def test_batch(self, batch: MicroBatch) -> list[_Prediction]:
        (sample,) = batch.data
        if "voting_list" not in sample:
            raise ConfigError("ClsVotingTester needs a 'voting_list' in data.test's samples. Set its test_mode=True.")
        scores = self.logits(self.collate(sample["voting_list"]), "cls_logits").float().softmax(dim=1)
        return self._score(scores.sum(dim=0, keepdim=True), sample, batch)
