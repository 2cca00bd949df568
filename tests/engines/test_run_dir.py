"""pimm never deletes or overwrites what it cannot make again."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pimm import HookBase
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_same, config, hooks, rows, train, train_until

VALIDATED = dict(data=dict(train=dict(type=Points), val=dict(type=Points, size=5)))
VALIDATED |= dict(hooks=hooks(dict(type="ClsEvaluator"), save_freq=1))


def contents(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["model/epoch_2.pth", "model/my favourite.PTH", "model/keep", "final.ckpt"])
def test_a_checkpoint_counts_under_any_name(tmp_path, name):
    train("run", **VALIDATED)
    Path("run/model/model_last.pth").rename("kept")
    for path in Path("run/model").iterdir():
        if path.name != "epoch_1.pth":
            path.unlink()
    Path("kept").rename(Path("run", name))
    resumed = train("run", **VALIDATED, epoch=3, resume="auto")
    assert resumed.start_epoch == 2 and Path("run", name).exists()
    assert_same(resumed, train("straight", **VALIDATED, epoch=3))
    assert rows("run") == rows("straight")


def test_another_run_s_checkpoint_in_the_folder_does_not_count(tmp_path):
    train("other", epoch=5)
    train_until(2, "run")
    shutil.copy("other/model/model_last.pth", "run/model/teacher.pth")
    assert_same(train("run", resume="auto"), train("straight"))
    assert Path("run/model/teacher.pth").exists()


def test_a_kill_between_a_checkpoint_s_names_loses_none_of_them(tmp_path):
    train("run", **VALIDATED, epoch=1)
    for name in ("model_best", "epoch_1", "model_last"):
        Path(f"run/model/{name}.pth").unlink()
    train("run", **VALIDATED, max_iter=4, resume="auto")
    assert torch.load("run/model/epoch_1.pth")["global_step"] == 3 and Path("run/model/model_best.pth").exists()


def test_going_back_twice_keeps_both_abandoned_ends_and_their_logs(tmp_path):
    train("run", **VALIDATED)
    for rate in (0.2, 0.3):
        precious = {Path("run", name).read_bytes() for name in ("model/epoch_2.pth", "metrics.jsonl")}
        changes = dict(resume=True, weight="run/model/epoch_1.pth", optimizer=dict(type="SGD", lr=rate, momentum=0.9))
        train("run", **VALIDATED, **changes)
        assert precious <= contents("run/model/superseded")


@pytest.mark.parametrize("start", [dict(overwrite=True), dict(resume="auto")])
def test_starting_afresh_keeps_results_and_the_user_s_files(tmp_path, start):
    train("run")
    shutil.rmtree("run/model")
    names = ["result/pred.npy", "samples/mine.png", "wandb/offline", "events.out.tfevents.1.host", "model/notes.txt"]
    for name in [*names, "config.py", *(["model/epoch_9.pth"] if "overwrite" in start else [])]:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(f"precious {name}")
    precious = {text for text in contents("run") if text.startswith(b"precious")}
    precious |= set() if "overwrite" in start else {Path("run/metrics.jsonl").read_bytes()}
    train("run", epoch=1, **start)
    assert precious <= contents("run") and len(rows("run")) == 3
    assert not Path("run/result").exists() and Path("run/model/notes.txt").exists()


def test_overwriting_another_trainer_s_run_deletes_nothing(tmp_path):
    Path("run/model").mkdir(parents=True)
    torch.save({"state_dict": {}}, "run/model/model_last.pth")
    for name in ("train.log", "config.py"):
        Path("run", name).write_text(f"their {name}")
    theirs = contents("run")
    train("run", overwrite=True)
    assert theirs <= contents("run")


class Meddles(HookBase):
    def after_epoch(self):
        self.trainer.wait_for_checkpoints()
        shutil.copytree("run", "backup")
        Path("run/.lock").unlink()
        second = "import pathlib, pimm.engines.run.lock as lock; lock.RunLock(pathlib.Path('run'))"
        self.output = subprocess.run([sys.executable, "-c", second], capture_output=True, text=True).stderr


def test_the_lock_survives_copying_and_removing_the_folder_s_files(tmp_path):
    assert "still running" in train("run", epoch=1, hooks=hooks(dict(type=Meddles))).hooks[-1].output
    with pytest.raises(ConfigError, match="already holds a run"):
        build_trainer(config("run"))
