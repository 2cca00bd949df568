import json
import shutil
from pathlib import Path

import pytest

from pimm import HookBase
from pimm.cli import main
from tests.support import hooks, rows, train
from tests.tasks.language.language import LENGTHS, Tokens, packed_run


class Norm(HookBase):
    evaluates = True

    def after_epoch(self):
        self.trainer.log({"val/norm": next(self.trainer.module.parameters()).norm()})


def settings(*extra):
    run = packed_run(val=dict(type=Tokens, lengths=LENGTHS[:5]))
    return run | dict(epoch=3, hooks=hooks(*extra, save_freq=1))


def scores(capsys, *words):
    assert main(["eval", *words]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_each_checkpoint_gets_the_figures_that_training_logged(capsys):
    averaged = dict(type="ValLossComputation", every_n=3, is_ema=True)
    train("run", **settings(dict(type="ModelEMA"), dict(type="AnswerEvaluator"), averaged, dict(type=Norm)))
    logged = [{tag: value for tag, value in row.items() if tag.startswith("val")} for row in rows("run")]
    logged, before = list(filter(None, logged)), Path("run/metrics.jsonl").read_bytes()
    assert len(logged) == 3 and len(logged[0]) == 5
    assert scores(capsys, "run", "--all") == [pytest.approx(row) for row in logged]
    assert scores(capsys, "run") == pytest.approx(logged[-1])
    shutil.copy("run/model/epoch_1.pth", "moved.pth")
    assert scores(capsys, "moved.pth", "--config-file", "run/config.py") == pytest.approx(logged[0])
    assert scores(capsys, "run", "--options", "data.val.lengths=[9]")["val/loss"] != logged[-1]["val/loss"]
    assert Path("run/metrics.jsonl").read_bytes() == before and not Path("exp").exists()


def test_scoring_nothing_is_an_error(capsys):
    train("run", **settings())
    assert main(["eval", "run"]) == 2 and "No hook of the config gives a metric" in capsys.readouterr().err


def test_test_only_runs_the_evaluators():
    run = settings(dict(type="AnswerEvaluator"))
    train("run", **run)
    train("scored", **run, test_only=True, weight="run")
    assert rows("scored")[-1]["val/loss"] == rows("run")[-1]["val/loss"]
