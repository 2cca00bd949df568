import numpy as np
import pytest
import torch

from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError, SampleError
from tests.support import config, hooks, rows, run_ranks, train, weights
from tests.tasks.points.clouds import (
    Pointwise,
    collect,
    predict,
    read_clouds,
    reference_figures,
    segmentation,
    write_clouds,
)

EVALUATOR = dict(type="SemSegEvaluator", write_cls_iou=True)


class Halve:
    """Keeps the even points, and lets each stand for the odd one after it."""

    def __call__(self, sample):
        whole = dict(origin_segment=sample["segment"], inverse=np.arange(len(sample["coord"])) // 2)
        return dict(coord=sample["coord"][::2], segment=sample["segment"][::2], **whole)


THROUGH_INVERSE = dict(transform=[dict(type=Halve), *collect("segment", "origin_segment", "inverse")])


def evaluated(folder, root, is_halved, **changes):
    val = THROUGH_INVERSE if is_halved else None
    return weights(train(folder, **segmentation(root, val, hooks=hooks(EVALUATOR), epoch=1) | changes)), rows(folder)[
        -1
    ]


def assert_exact(state, row, root, is_halved):
    clouds = read_clouds(root, "val").values()
    seen = [coord[::2].repeat(2, axis=0)[: len(coord)] if is_halved else coord for coord, _ in clouds]
    expected = reference_figures([predict(state, coord) for coord in seen], [labels for _, labels in clouds])
    assert {name: row[f"val/{name}"] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert np.mean([value for tag, value in row.items() if tag.endswith(" IoU")]) == pytest.approx(row["val/mIoU"])


@pytest.mark.parametrize("is_halved", [False, True])
def test_the_figures_are_scikit_learns_for_any_batch_size(tmp_path, is_halved):
    root = write_clouds(tmp_path / "data")
    results = [evaluated(tmp_path / str(size), root, is_halved, batch_size_val=size) for size in (1, 3)]
    for state, row in results:
        assert_exact(state, row, root, is_halved)
    assert results[0][1]["val/loss"] == pytest.approx(results[1][1]["val/loss"], abs=1e-6)


def on_ranks(folder, root):
    cases = [("ddp", 3), ("ddp", 9), ("fsdp2", 6)]  # Five clouds: shares that are uneven, and one that is empty.
    return [
        evaluated(folder / str(size), root, True, batch_size=3, batch_size_val=size, parallel=dict(strategy=strategy))
        for strategy, size in cases
    ]


def test_the_figures_are_exact_on_three_ranks(tmp_path):
    root = write_clouds(tmp_path / "data")
    for state, row in run_ranks(3, on_ranks, tmp_path, root)[0]:
        assert_exact(state, row, root, True)


class Shuffling(Pointwise):
    """Draws in eval mode too, as Point Transformer V3 does for the order of its serialisations."""

    def forward(self, batch):
        return super().forward(batch) + torch.randn(len(batch["feat"]), 3)


def test_the_workers_do_not_change_the_figures_of_a_model_that_draws(tmp_path):
    root = write_clouds(tmp_path / "data")
    model = segmentation(root)["model"] | dict(backbone=dict(type=Shuffling))
    first, second = (evaluated(tmp_path / str(n), root, False, model=model, num_worker=n)[1] for n in (0, 1))
    assert (first["val/loss"], first["val/mIoU"]) == (second["val/loss"], second["val/mIoU"])


def test_it_runs_at_steps_and_chooses_the_best(tmp_path):
    listed = hooks(dict(type="SemSegEvaluator", every_n_steps=3))
    trainer = train(tmp_path / "run", **segmentation(write_clouds(tmp_path / "data"), hooks=listed, epoch=4))
    figures = {row["step"]: row["val/mIoU"] for row in rows(tmp_path / "run") if "val/mIoU" in row}
    assert list(figures) == [3, 6, 8] and trainer.best_metric_value == max(figures.values())
    assert (tmp_path / "run/model/model_best.pth").is_file()


def test_mistakes_are_named(tmp_path):
    root = write_clouds(tmp_path / "data")
    changes = segmentation(root, hooks=hooks(EVALUATOR))
    for data, message in ((dict(val=None), "needs data.val"), (dict(names=["a"]), "data.names has 1 entries")):
        with pytest.raises(ConfigError, match=message):
            build_trainer(config(tmp_path / "a", **changes | dict(data=changes["data"] | data)))
    no_inverse = dict(transform=[dict(type="Copy"), *collect("segment", "origin_segment")])
    with pytest.raises(ConfigError, match="return_inverse=True"):
        train(tmp_path / "b", **segmentation(root, no_inverse, hooks=hooks(EVALUATOR)))
    np.save(root / "val/scene1/segment.npy", np.full(73, 3))
    with pytest.raises(SampleError, match="(?s)val/scene1.*label 3"):
        train(tmp_path / "c", **changes)
