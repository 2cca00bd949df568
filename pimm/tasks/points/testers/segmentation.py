"""The tester of semantic segmentation."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.engines.build.data import dataset_of, eval_loader_of
from pimm.engines.test import TESTERS, TesterBase
from pimm.evaluation.class_counts import summarize
from pimm.tasks.points.testers.fragments import on_stored_points, score_points
from pimm.tasks.points.testers.pictures import Outcome, write_confusion, write_errors
from pimm.tasks.points.transforms.points import Sample
from pimm.utils.errors import ConfigError


@runtime_checkable
class WritesSubmission(Protocol):
    def write_submission(self, folder: Path, name: str, classes: np.ndarray) -> None:
        """Write one cloud's predicted classes as its benchmark takes them."""


@runtime_checkable
class FinishesResults(Protocol):
    def finish_results(self, folder: Path, counts: np.ndarray | None) -> None:
        """Called on rank 0, once `folder` holds every prediction."""


class _Tested(NamedTuple):
    name: str
    outcome: Outcome | None


@TESTERS.register_module()
class SemSegTester(TesterBase):
    """Sums each point's softmax scores over all fragments of its cloud, and writes `<name>_pred.npy`.

    It also writes a confusion matrix, and draws the errors from above. `batch_size_test` counts the fragments in a
    forward. A sample without `fragment_list` is one fragment. A dataset with `test_mode=False` is scored on the
    points that its transforms keep, and gets no predictions.
    """

    def build_test_loader(self) -> EvalLoader:
        dataset = dataset_of(self.cfg, "test", self.model)
        if _covers_every_point(dataset):
            return self.build_whole_sample_loader(dataset)
        self.logger.info(
            "data.test has test_mode=False, so the test scores the points that its transforms keep, and writes no "
            "predictions. test_mode=True covers every point."
        )
        return eval_loader_of(self.cfg, dataset, self.cfg.batch_size_test_per_gpu)

    @property
    def _dataset(self) -> Any:
        """A user's `test_loader` may have none."""
        return getattr(self.test_loader, "dataset", None)

    def test_batch(self, batch: MicroBatch) -> list[_Tested]:
        if _covers_every_point(self._dataset):
            return [self._test_cloud(cloud, number) for cloud, number in zip(batch.data, batch.ids or [0], strict=True)]
        if "segment" not in batch.data:
            raise ConfigError("With test_mode=False, data.test needs 'segment' among Collect's keys.")
        logits = self.logits(batch.data, "seg_logits")
        self.report.add(logits.argmax(dim=1), batch.data["segment"], logits.shape[1], f"Samples {batch.ids}")
        return []

    def _test_cloud(self, cloud: Mapping[str, Any], number: int) -> _Tested:
        name = re.sub(r"[/\\\0]", "-", str(cloud.get("name", number)))
        scores = score_points(cloud, name, self._fragment_logits, self.cfg.batch_size_test_per_gpu)
        prediction = on_stored_points(cloud, scores.argmax(dim=1).cpu())
        self._save(cloud, name, scores, prediction)

        line = f"Test: {name} ({len(prediction):,} points)"
        outcome = None
        labels = cloud.get("origin_segment", cloud.get("segment"))
        if labels is not None:
            counts = self.report.add(prediction, torch.as_tensor(labels), scores.shape[1], f"Sample {name!r}")
            if counts[2].any():
                line += f" allAcc: {summarize(counts)['allAcc']:.4f}"
                outcome = self._outcome(cloud, np.asarray(labels).reshape(-1), prediction.numpy())
        if self.verbose:
            self.logger.info(line)
        return _Tested(name, outcome)

    def _fragment_logits(self, fragments: list[Sample]) -> Tensor:
        return self.logits(self.collate(fragments), "seg_logits")

    def _save(self, cloud: Mapping[str, Any], name: str, scores: Tensor, prediction: Tensor) -> None:
        ranked = getattr(self._dataset, "ranked_classes", 1)
        if ranked > 1:
            prediction = on_stored_points(cloud, scores.topk(min(ranked, scores.shape[1]), dim=1).indices.cpu())
        self.save_prediction(name, prediction)
        if isinstance(self._dataset, WritesSubmission):
            self._dataset.write_submission(self.result_folder / "submit", name, prediction.numpy())

    def _outcome(self, cloud: Mapping[str, Any], labels: np.ndarray, prediction: np.ndarray) -> Outcome | None:
        if "stored_coord" not in cloud or np.shape(cloud["stored_coord"]) != (len(labels), 3):
            return None
        labels = np.where(labels == self.cfg.data.get("ignore_index", -1), -1, labels)
        outcome = Outcome(cloud["scan"], np.asarray(cloud["stored_coord"]), labels, prediction)
        return outcome.thinned(clouds=len(self._dataset or [cloud]))

    def finish(self, entries: list[_Tested]) -> None:
        if clashes := [name for name, count in Counter(entry.name for entry in entries).items() if count > 1]:
            raise ConfigError(
                f"Several clouds of data.test are named {clashes[0]!r}, so their predictions overwrote each other. "
                "Rename them, or test each dataset with a save_path of its own."
            )
        write_confusion(self.result_folder, self.report)
        in_order = sorted(entries, key=lambda entry: entry.name)
        write_errors(self.result_folder, [entry.outcome for entry in in_order if entry.outcome is not None])
        if entries and isinstance(self._dataset, FinishesResults):
            counts = None if self.report.counts is None else self.report.counts.numpy()
            self._dataset.finish_results(self.result_folder, counts)


def _covers_every_point(dataset: object) -> bool:
    return getattr(dataset, "test_mode", True) is not False
