import numpy as np
import pytest

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import assert_same, config, hooks, rows, run_ranks, train, weights
from tests.tasks.points.clouds import predict, read_clouds, reference_figures, segmentation, write_clouds


class FirstIsBest(HookBase):
    select_best = True

    def __init__(self, is_ema=False):
        self.is_ema = is_ema

    def after_epoch(self):
        self.trainer.report_metric("score", -self.trainer.epoch)


def finish(folder, root, tester=None, chooser=None, **changes):
    listed = [dict(type="ModelEMA", decay=0.5), dict(type=FirstIsBest, **chooser or {})]
    listed.append(dict(type="PreciseEvaluator", **tester or {}))
    return weights(train(folder, **segmentation(root, hooks=hooks(*listed), **changes)))


def assert_tested(folder, root, state):
    clouds = read_clouds(root, "test")
    expected = [predict(state, coord) for coord, _ in clouds.values()]
    assert [np.load(folder / f"result/{name}_pred.npy").tolist() for name in clouds] == [
        one.tolist() for one in expected
    ]
    figures = reference_figures(expected, [labels for _, labels in clouds.values()])
    assert rows(folder)[-1]["test/mIoU"] == pytest.approx(figures["mIoU"])


@pytest.mark.parametrize(
    ("tester", "chooser", "file", "is_ema"),
    [
        ({}, {}, "model_best", False),
        (dict(test_last=True), {}, "model_last", False),
        ({}, dict(is_ema=True), "model_best", True),
        (dict(test_last=True, is_ema=True), {}, "model_last", True),
    ],
)
def test_it_tests_the_chosen_weights_and_puts_the_live_ones_back(tmp_path, tester, chooser, file, is_ema):
    root = write_clouds(tmp_path / "data")
    live = finish(tmp_path / "run", root, tester, chooser)
    assert_tested(tmp_path / "run", root, read_weights(tmp_path / f"run/model/{file}.pth", is_ema))
    assert_same(live, read_weights(tmp_path / "run"))


def on_ranks(folder, root):
    for strategy in ("ddp", "fsdp2"):
        for file, tester in (("model_best", {}), ("model_last", dict(test_last=True))):
            finish(folder / strategy / file, root, tester, parallel=dict(strategy=strategy))


def test_it_works_under_ddp_and_fsdp2(tmp_path):
    root = write_clouds(tmp_path / "data")
    run_ranks(2, on_ranks, tmp_path, root)
    for strategy in ("ddp", "fsdp2"):
        for file in ("model_best", "model_last"):
            folder = tmp_path / strategy / file
            assert_tested(folder, root, read_weights(folder / f"model/{file}.pth"))


def test_test_only_tests_the_given_weights(tmp_path):
    root = write_clouds(tmp_path / "data")
    live = finish(tmp_path / "run", root)
    given = dict(test_only=True, weight=str(tmp_path / "run/model/model_last.pth"))
    finish(tmp_path / "again", root, **given)
    assert_tested(tmp_path / "again", root, live)
    with pytest.raises(ConfigError, match="weight_ema=True"):
        finish(tmp_path / "averaged", root, dict(is_ema=True), **given)


def test_a_mistake_in_the_test_data_shows_before_training(tmp_path):
    changes = segmentation(write_clouds(tmp_path / "data"), test=dict(split="tests"))
    with pytest.raises(ConfigError, match="PreciseEvaluator.*split='tests'"):
        build_trainer(config(tmp_path / "run", hooks=hooks(dict(type="FinalEvaluator")), **changes))
