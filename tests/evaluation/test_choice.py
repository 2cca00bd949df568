"""Every command takes the weights that the run has recorded as its result."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.engines.hooks.evaluator import Evaluator
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_same, config, hooks, rows, train, train_until

DATA = dict(train=dict(type=Points), val=dict(type=Points, size=5))


class Scripted(Evaluator):
    """Its metric is least after the second of three rounds."""

    metric = "regret"
    select_best = True

    def __init__(self, higher_is_better=False, is_ema=False, every_n_steps=0):
        self.higher_is_better = higher_is_better
        self.is_ema = is_ema
        self.set_period(every_n_steps)

    def validate(self):
        return {"val/regret": abs(self.trainer.global_step - 6.0)}


def trained(*extra, epoch=3, **arguments):
    return train("run", epoch=epoch, data=DATA, hooks=hooks(dict(type=Scripted, **arguments), *extra))


@pytest.mark.parametrize(
    ("flags", "name", "ema"),
    [([], "best", True), (["--no-ema"], "best", False), (["--weights", "last"], "last", True)],
)
def test_export_takes_the_result_unless_told_otherwise_and_says_which(flags, name, ema, capsys):
    trained(dict(type="ModelEMA"), is_ema=True)
    assert json.loads(Path("run/run.json").read_text())["result"] == {"weights": "best", "ema": True}
    capsys.readouterr()
    assert main(["export", "run", "out.safetensors", *flags]) == 0
    assert f"the {name}, {'averaged' if ema else 'live'} weights" in capsys.readouterr().out
    assert_same(load_file("out.safetensors"), dict(read_weights(f"run/model/model_{name}.pth", ema)))


def test_a_run_that_has_not_finished_is_called_so(capsys):
    train_until(2, "run")
    assert main(["export", "run", "out.safetensors"]) == 0
    assert "has not finished. Its status is 'stopped'" in capsys.readouterr().out


def test_weight_takes_a_run_s_result():
    trained()
    started = build_trainer(config("next", weight="run"))
    started.close()
    assert_same(started, train("two rounds"))


def test_a_metric_of_unknown_direction_is_asked_for():
    with pytest.raises(ConfigError, match="Set higher_is_better"):
        trained(higher_is_better=None)


def test_early_stopping_shares_the_direction():
    trainer = trained(dict(type="EarlyStopping", patience=1), epoch=9)
    assert (trainer.global_step, trainer.best_metric_value) == (9, 0)


def test_the_last_step_is_validated_too():
    trainer = trained(epoch=2, every_n_steps=4)
    assert [row["step"] for row in rows("run") if "val/regret" in row] == [4, 6]
    assert_same(dict(read_weights("run/model/model_best.pth")), trainer)


@pytest.mark.parametrize("words", [["export", "run", "mine.safetensors"], ["report", "run", "-o", "mine.html"]])
def test_a_file_that_is_not_pimm_s_needs_overwrite(words, capsys):
    train("run")
    mine = Path(words[-1])
    mine.write_text("mine")
    assert main(words) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert mine.read_text() == "mine"
    assert main([*words, "--overwrite"]) == 0
    assert main(words) == 0


def test_an_export_never_replaces_the_weights_that_its_run_started_from(capsys):
    train("first")
    assert main(["export", "first", "start.safetensors"]) == 0
    train("second", weight="start.safetensors")
    assert main(["export", "second", "start.safetensors"]) == 2
    assert "started from" in capsys.readouterr().err


def test_the_baseline_of_the_first_step_is_never_the_result(capsys):
    validation = dict(type="ValLossComputation", every_n=100, run_at_start=True, select_best=True)
    train("run", data=DATA, optimizer=dict(type="SGD", lr=0.1, maximize=True), hooks=hooks(validation))
    first, last = (row["val_loss/reg"] for row in rows("run") if "val_loss/reg" in row)
    assert first < last
    assert main(["export", "run", "out.safetensors"]) == 0
    assert "the best, live weights, of step 6" in capsys.readouterr().out
