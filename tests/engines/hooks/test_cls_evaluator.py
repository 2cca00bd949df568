import pytest
import torch
from sklearn import metrics

from pimm.datasets.collate import collate_fn
from tests.support import Points, hooks, rows, train


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (4, 2), (50, 0)])
def test_every_sample_counts_once(tmp_path, batch_size, workers):
    data = dict(train=dict(type=Points), val=dict(type=Points, size=11))
    changes = dict(data=data, batch_size_val=batch_size, num_worker=workers, hooks=hooks(dict(type="ClsEvaluator")))
    trainer = train(tmp_path, **changes)
    batch = collate_fn([Points(11)[index] for index in range(11)])
    with torch.no_grad():
        outputs = trainer.module.eval()(batch)
    pair = batch["category"], outputs["cls_logits"].argmax(1)
    expected = {
        "val/loss": outputs["loss"].item(),
        "val/allAcc": metrics.accuracy_score(*pair),
        "val/mAcc": metrics.balanced_accuracy_score(*pair),
        "val/mIoU": metrics.jaccard_score(*pair, average="macro"),
    }
    assert {tag: rows(tmp_path)[-1][tag] for tag in expected} == pytest.approx(expected)
    best = max((row for row in rows(tmp_path) if "val/allAcc" in row), key=lambda row: row["val/allAcc"])
    saved = torch.load(tmp_path / "model/model_best.pth")
    assert (saved["global_step"], saved["best_metric_value"]) == (best["step"], best["val/allAcc"])
