"""`pimm check`, `list`, `config` and `init`."""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from pimm import HookBase
from pimm.cli import main
from pimm.config import load_config
from pimm.config.config import plain
from pimm.diagnostics.check.verdict import try_config
from pimm.engines.hooks import EveryN
from tests.engines.test_resume import Drift, Seekable
from tests.support import CONFIG, Net, Points, rows, run_ranks


class Forgetful(Drift):
    def state_dict(self):
        return {"total": self.total, "recent": self.recent}


class Harmless(HookBase):
    def before_train(self):
        self.started, self.folder, self.model = time.time(), self.trainer.cfg.save_path, self.trainer.model

    def after_step(self):
        self.last = self.trainer.comm_info["model_output_dict"]["loss"].item()


class LatePeriodic(EveryN):
    def every_n_impl(self, *args):
        raise KeyError("late and periodic")


class LateByHand(HookBase):
    def after_step(self):
        if self.trainer.global_step % 500 == 0:
            raise KeyError("late by hand")


class LateRound(HookBase):
    every = 50

    def after_epoch(self):
        if (self.trainer.epoch + 1) % self.every == 0:
            raise KeyError("late round")


class LateCounter(HookBase):
    def __init__(self, milestones):
        self.milestones, self.calls = milestones, 0

    def after_step(self):
        self.calls += 1
        assert self.calls not in self.milestones


class LastRound(HookBase):
    def before_epoch(self):
        assert self.trainer.epoch < self.trainer.max_epoch - 1


class OwnGenerator(Points):
    def __init__(self, seed):
        super().__init__()
        self.generator = np.random.default_rng(seed)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"noise": self.generator.random()}


class ForgetfulStream(Seekable):
    def load_state_dict(self, state):
        pass


class Warming(Net):
    calls = 0

    def forward(self, batch):
        self.calls += self.training
        return super().forward(batch | {"x": batch["x"] * self.calls})


class Unseeded(Net):
    def forward(self, batch):
        return super().forward(batch | {"x": batch["x"] * random.Random().random()})


def write(text):
    imports = "from tests.cli.test_tools import *\nfrom pimm.config import default_hooks\n"
    Path("c.py").write_text(f"{imports}{CONFIG}\nepoch = 400\n{text}")


def check(text, *options):
    write(text)
    return main(["check", "--config-file", "c.py", *(["--options", *options] if options else [])])


def test_a_sound_config_passes_and_leaves_nothing(tmp_path, capsys, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    text = """
model = dict(type=Net, dropout=0.2, norm=True)
data = dict(train=dict(type=Points, size=99, augment=True), val=dict(type=Points, size=99, broken=[50]))
hooks = [*default_hooks(), dict(type=Drift), dict(type=Harmless), dict(type="ModelEMA"), dict(type="ClsEvaluator")]
"""
    assert check(text, "use_wandb=True", "save_path=run") == 0
    shown = capsys.readouterr()
    assert "after_epoch     InformationWriter, Drift, ClsEvaluator" in shown.out and "No problem found" in shown.out
    assert shown.err == "" and sorted(path.name for path in tmp_path.iterdir()) == ["c.py", "tmp"]
    assert list(tmp_path.glob("tmp/pimm*")) == []


def test_all_mistakes_are_listed_at_once(capsys):
    text = "hooks = [dict(type='IterationTimer', warmup_iter=-1), dict(type='Nope')]\nscheduler = 3"
    assert check(text, "epochs=1", "batch_size=0", "optimizer.lrr=1", "model.droput=1") == 2
    message = capsys.readouterr().err
    assert "7 mistakes" in message
    assert all(
        word in message for word in ("warmup_iter", "Nope", "scheduler", "epochs", "batch_size", "lrr", "droput")
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hooks = [dict(type=Forgetful), dict(type=Harmless)]", ["hook Forgetful did not survive the resume: epochs."]),
        ("data = dict(train=dict(type=OwnGenerator, seed=0))", ["state of data.train did not survive"]),
        ("data = dict(train=dict(type=OwnGenerator, seed=None))", ["data.train gives other batches in each run"]),
        ("data = dict(train=dict(type=ForgetfulStream, size=40))", ["state of data.train did not survive"]),
        ("hooks = [dict(type=LateCounter, milestones=(70, 90)), dict(type=LastRound)]", ["at step 70", "in round 400"]),
        ("model = dict(type=Warming)", ["the model did not survive the resume: calls."]),
        ("model = dict(type=Unseeded)", ["Two straight runs gave different weights"]),
        (
            "hooks = [dict(type=LatePeriodic, every_n=999), dict(type=LateByHand), dict(type=LateRound)]",
            ["LatePeriodic will fail", "LateByHand will fail in after_step, at step 500", "after_epoch, in round 50"],
        ),
    ],
)
def test_problems_are_named(capsys, text, words):
    assert check(text) == 1
    message = capsys.readouterr().err
    assert all(word in message for word in words) and "Harmless" not in message


def problems_on_ranks():
    return try_config("c.py", {"parallel.strategy": "fsdp2"})[1]


def test_check_on_two_ranks():
    write("hooks = [*default_hooks(), dict(type=Forgetful), dict(type='ModelEMA')]")
    first, second = run_ranks(2, problems_on_ranks)
    assert first == second and len(first) == 1 and "Forgetful" in first[0]


def test_list(capsys):
    assert main(["list"]) == 0
    shown = capsys.readouterr().out
    assert "  IterationTimer(warmup_iter=1)\n      Times loading" in shown and "  PolyLR(power=0.9)" in shown
    assert "  digits/point_cls\n      A small PointNet" in shown
    assert main(["list", "hoks"]) == 2 and "Did you mean 'hooks'" in capsys.readouterr().err


def test_config_prints_a_config(capsys):
    options = ["lr=0.5", "save_path=a'b", "wandb_key=secret-secret"]
    assert main(["config", "--config-file", "digits/point_cls", "--options", *options]) == 0
    Path("printed.py").write_text(capsys.readouterr().out)
    assert plain(load_config("printed.py")) == plain(load_config("digits/point_cls", options[:2]))
    assert main(["config", "--config-file", "digits/point_cls", "--options", "optimizer.lrr=1"]) == 2


def test_a_new_project_checks_trains_and_tests(capsys, monkeypatch):
    assert main(["init", "my project"]) == 0 and "cd 'my project'" in capsys.readouterr().out
    Path("my project/my_hooks.py").write_text(Path("my project/my_hooks.py").read_text() + "# Edited.\n")
    assert main(["init", "my project"]) == 2 and "# Edited." in Path("my project/my_hooks.py").read_text()
    words = ["--config-file", "my project/config.py", "--options", "epoch=6", "save_path=run"]
    assert [main([command, *words]) for command in ("check", "train", "test")] == [0, 0, 0]
    assert rows("run")[-1]["val/allAcc"] > 0.9 and rows("run")[-1]["train/lowest_loss"] < 0.3
    assert main(["list", "hooks", *words[:2]]) == 0 and "MyLowestLoss()" in capsys.readouterr().out
