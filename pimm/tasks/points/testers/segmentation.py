"""The tester of semantic segmentation."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.build.data import dataset_of, eval_loader_of
from pimm.engines.test import TESTERS, TesterBase
from pimm.evaluation.class_counts import summarize
from pimm.tasks.points.testers.fragments import on_stored_points, score_points
from pimm.utils.errors import ConfigError


@TESTERS.register_module()
class SemSegTester(TesterBase):
    """Sums each point's softmax scores over all fragments of its cloud, and writes `<name>_pred.npy`.

    `batch_size_test` counts the fragments in a forward. A sample without `fragment_list` is its own single fragment.
    A dataset with `test_mode=False` is scored on the points that its transforms keep, and gets no predictions.
    """

    def build_test_loader(self) -> Any:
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
        return getattr(self.test_loader, "dataset", None)

    def test_batch(self, batch: MicroBatch) -> list[Any]:
        if _covers_every_point(self._dataset):
            return [self._test_cloud(cloud, number) for cloud, number in zip(batch.data, batch.ids or [0], strict=True)]
        if "segment" not in batch.data:
            raise ConfigError("With test_mode=False, data.test needs 'segment' among Collect's keys.")
        logits = self.logits(batch.data, "seg_logits")
        prediction, labels = logits.argmax(dim=1).cpu(), batch.data["segment"].cpu()
        self.report.add(prediction, labels, logits.shape[1], f"Samples {batch.ids}")
        return []

    def _test_cloud(self, cloud: Mapping[str, Any], number: int) -> str:
        name = re.sub(r"[/\\\0]", "-", str(cloud.get("name", number)))
        scores = score_points(cloud, name, self._fragment_logits, self.cfg.batch_size_test_per_gpu)
        prediction = saved = on_stored_points(cloud, scores.argmax(dim=1).cpu())
        if (ranked := getattr(self._dataset, "ranked_classes", 1)) > 1:
            saved = on_stored_points(cloud, scores.topk(min(ranked, scores.shape[1]), dim=1).indices.cpu())
        self.save_prediction(name, saved)
        if hasattr(self._dataset, "write_submission"):
            self._dataset.write_submission(self.result_folder / "submit", name, saved.numpy())
        labels = cloud.get("origin_segment" if "origin_segment" in cloud else "segment")
        result = ""
        if labels is not None:
            counts = self.report.add(prediction, torch.as_tensor(labels), scores.shape[1], f"Sample {name!r}")
            result = f" allAcc: {summarize(counts)['allAcc']:.4f}" if counts[2].any() else ""
        if self.verbose:
            self.logger.info(f"Test: {name} ({len(prediction):,} points){result}")
        return name

    def _fragment_logits(self, fragments: list[Any]) -> Tensor:
        return self.logits(self.collate(fragments), "seg_logits")

    def finish(self, entries: list[Any]) -> None:
        if clashes := [name for name, count in Counter(entries).items() if count > 1]:
            raise ConfigError(
                f"Several clouds of data.test are named {clashes[0]!r}, so their predictions overwrote each other. "
                "Rename them, or test each dataset with a save_path of its own."
            )
        if entries and hasattr(self._dataset, "finish_results"):
            counts = None if self.report.counts is None else self.report.counts.numpy()
            self._dataset.finish_results(self.result_folder, counts)


def _covers_every_point(dataset: Any) -> bool:
    return getattr(dataset, "test_mode", True) is not False
