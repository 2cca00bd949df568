"""Same run: a stopped and resumed run equals the straight one."""

import json
import logging
import random
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.config import load_config
from pimm.engines.train import Trainer, build_trainer
from pimm.utils.errors import CheckpointError, ConfigError
from tests.support import (
    Net,
    Points,
    assert_resumes_everywhere,
    assert_same,
    config,
    hooks,
    rows,
    scalars,
    train,
    train_until,
)


class Drift(HookBase):
    """Changes training by an amount that depends on its state and on random draws."""

    def __init__(self, scale=0.01):
        self.scale, self.total, self.epochs, self.recent = scale, np.float32(0), 0, deque(maxlen=2)

    def before_epoch(self):
        self.epochs += 1

    def before_step(self):
        self.total += np.float32(random.random())
        self.recent.append(np.arange(2) * self.total)
        batch = self.trainer.comm_info["input_dict"]
        self.trainer.comm_info["input_dict"] = batch | {"x": batch["x"] + self.scale * float(self.recent[0][1])}
        self.trainer.storage.put_scalar("drift", self.recent[0])

    def after_epoch(self):
        self.trainer.log({"epochs": self.epochs, f"drift/{self.scale}": self.trainer.storage.history("drift").avg[1]})
        if self.trainer.writer:
            self.trainer.writer.add_scalar("by_epoch", self.total, self.trainer.epoch + 1)

    def state_dict(self):
        return {"total": self.total, "epochs": self.epochs, "recent": self.recent}

    def load_state_dict(self, state):
        vars(self).update(state)


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, size=14):
        self.points = Points(size, augment=True)

    def __iter__(self):
        return (self.points[index] for index in range(len(self.points)))


class Seekable(Counting):
    position = 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            Logged.loads.append(self.position - 1)
            yield self.points[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Logged(Points):
    loads = []

    def __getitem__(self, index):
        self.loads.append(index)
        return super().__getitem__(index)


class OwnLoader(Trainer):
    def build_train_loader(self):
        return torch.utils.data.DataLoader(Points(16, augment=True), batch_size=2, shuffle=True)


BUSY = dict(
    model=dict(type=Net, dropout=0.3, norm=True),
    data=dict(train=dict(type=Points, size=26, augment=True), val=dict(type=Points, size=5)),
    gradient_accumulation_steps=2,
    optimizer=dict(type="AdamW", lr=0.01),
    scheduler=dict(type="OneCycleLR", max_lr=0.05),
    clip_grad=1.0,
    hooks=hooks(dict(type=Drift), dict(type="ClsEvaluator")),
)


STORED = BUSY | dict(model=dict(type=Net), hooks=hooks(dict(type="ModelEMA"), dict(type="ClsEvaluator"), keep_last=1))


def test_every_step(tmp_path):
    straight = assert_resumes_everywhere(tmp_path, **BUSY)
    assert [row["step"] for row in rows(tmp_path / "straight") if "val/allAcc" in row] == [3, 6]
    for step in range(1, 7):
        assert scalars(tmp_path / f"stopped-{step}") == scalars(tmp_path / "straight")
        best = [torch.load(tmp_path / run / "model/model_best.pth") for run in ("straight", f"stopped-{step}")]
        assert best[0]["global_step"] == best[1]["global_step"]
        assert best[1]["best_metric_value"] == straight.best_metric_value


@pytest.mark.parametrize(
    "changes",
    [
        dict(resumed=dict(num_worker=2), steps=[2, 3]),
        dict(epoch=4, eval_epoch=2, steps=[3, 4, 6]),
        dict(max_iter=5),
        dict(enable_amp=True, steps=[1, 4]),
        dict(optimizer=dict(type="AdamW", fused=True), steps=[1, 3, 4]),
        dict(data=dict(train=dict(type=Counting, size=28)), scheduler=None, hooks=hooks()),
        dict(data=dict(train=dict(type=Seekable, size=28)), max_iter=7, hooks=hooks()),
        dict(data=dict(train=dict(type=Seekable, size=28)), max_iter=7, hooks=hooks(), num_worker=1, steps=[2, 3]),
        dict(train=dict(type=OwnLoader), steps=[1, 4, 5]),
    ],
    ids=["workers", "rounds", "max_iter", "fp16", "fused", "stream", "seekable", "seekable-worker", "own-loader"],
)
def test_variants(tmp_path, changes):
    assert_resumes_everywhere(tmp_path, **BUSY | changes)


@pytest.mark.parametrize(("kind", "expected"), [(Logged, 4), (Seekable, 4)])
def test_resume_is_a_seek(tmp_path, kind, expected):
    changes = dict(epoch=1, data=dict(train=dict(type=kind, size=12)))
    train_until(2, tmp_path, **changes)
    Logged.loads.clear()
    train(tmp_path, resume=True, **changes)
    assert len(Logged.loads) == expected


def test_a_stream_without_state_says_that_it_is_fast_forwarded(tmp_path):
    train_until(2, tmp_path, data=dict(train=dict(type=Counting)))
    train(tmp_path, resume=True, data=dict(train=dict(type=Counting)))
    assert "fast-forwarded through 2 steps" in (tmp_path / "train.log").read_text()


def test_logs_beyond_the_checkpoint_are_cut(tmp_path):
    changes = BUSY | dict(
        hooks=[*BUSY["hooks"][:2], dict(type="CheckpointSaver", every_n_steps=1, keep_last=9), *BUSY["hooks"][3:]]
    )
    straight = train(tmp_path / "a", **changes)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with open(tmp_path / "b/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "tor')
    again = train(tmp_path / "b", **changes, resume=True, weight=str(tmp_path / "b/model/step_2.pth"))
    assert_same(again, straight)
    assert rows(tmp_path / "b") == rows(tmp_path / "a")
    assert scalars(tmp_path / "b") == scalars(tmp_path / "a")
    assert load_config(tmp_path / "b/config.py").weight is None


def test_a_finished_run_is_left_alone(tmp_path):
    first = train(tmp_path / "run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    assert_same(train(tmp_path / "run", resume=True), first)
    assert before == {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}


def test_the_drawn_seed_comes_back(tmp_path):
    seed = train_until(2, tmp_path / "a", **BUSY, seed=None).cfg.seed
    elsewhere = train(tmp_path / "b", **BUSY, seed=None, resume=True, weight=str(tmp_path / "a/model/model_last.pth"))
    resumed = train(tmp_path / "a", **BUSY, seed=None, resume="auto")
    assert resumed.cfg.seed == elsewhere.cfg.seed == seed
    assert_same(resumed, train(tmp_path / "c", **BUSY, seed=seed))
    assert_same(resumed, elsewhere)


@pytest.mark.parametrize("longer", [dict(epoch=3), dict(max_iter=8)])
def test_a_run_can_be_extended(tmp_path, longer):
    train(tmp_path / "a", **(dict(max_iter=4) if "max_iter" in longer else {}))
    assert_same(train(tmp_path / "a", resume=True, **longer), train(tmp_path / "b", **longer))
    assert rows(tmp_path / "a")[-1] == rows(tmp_path / "b")[-1]


def test_the_schedule_is_rebuilt_for_a_new_length(tmp_path):
    changes = dict(scheduler=dict(type="OneCycleLR", max_lr=0.1))
    train(tmp_path / "a", **changes)
    train(tmp_path / "a", resume=True, epoch=4, **changes)
    train(tmp_path / "b", epoch=4, **changes)
    assert [row["params/lr"] for row in rows(tmp_path / "a")[6:]] == [
        row["params/lr"] for row in rows(tmp_path / "b")[6:]
    ]
    log = (tmp_path / "a/train.log").read_text()
    assert "epoch: 2 -> 4" in log and "schedule is rebuilt" in log


def test_a_changed_rate_takes_effect(tmp_path):
    train_until(2, tmp_path)
    train(tmp_path, resume=True, optimizer=dict(type="SGD", lr=0.5, momentum=0.9))
    assert [row["params/lr"] for row in rows(tmp_path)] == [0.1, 0.1, 0.5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(batch_size=2), "batch_size.* was 4 and is now 2"),
        (dict(data=dict(train=dict(type=Points, size=16))), "length of data.train was 12 and is now 16"),
        (dict(seed=2), "seed was 1"),
        (dict(model=dict(type=Net, norm=True)), "missing"),
    ],
)
def test_changes_that_void_the_position_are_refused(tmp_path, changes, words):
    train_until(2, tmp_path)
    with pytest.raises(ConfigError, match=words):
        train(tmp_path, resume=True, **changes)
    assert train(tmp_path, resume=True).global_step == 6


def test_hooks_get_their_own_state_back_in_any_order(tmp_path, caplog):
    a, b = dict(type=Drift, name="a"), dict(type=Drift, name="b", scale=0.02)
    stopped = train_until(2, tmp_path, hooks=hooks(a, b, dict(type=Drift, name="gone")))
    with caplog.at_level(logging.INFO, "pimm"):
        resumed = train(tmp_path, resume=True, test_only=True, hooks=[dict(type=Drift), b, *hooks(a)])
    totals = [{hook.name: hook.total for hook in one.hooks if isinstance(hook, Drift)} for one in (stopped, resumed)]
    assert totals[1] == {None: 0, "a": totals[0]["a"], "b": totals[0]["b"]} and totals[0]["a"] != totals[0]["b"]
    assert type(totals[1]["a"]) is np.float32
    assert "state of gone is dropped" in caplog.text


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [_flip, lambda p: p.write_bytes(b""), lambda p: p.write_bytes(p.read_bytes()[:-99])])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, damage):
    straight = train(tmp_path)
    damage(tmp_path / "model/model_last.pth")
    assert_same(train(tmp_path, resume="auto"), straight)
    assert "Passing over it for step_3.pth" in (tmp_path / "train.log").read_text()
    for path in (tmp_path / "model").glob("step_*"):
        damage(path)
    with pytest.raises(CheckpointError, match="No checkpoint .* is intact"):
        train(tmp_path, resume="auto")
    assert len(rows(tmp_path)) == 6


def test_auto_starts_afresh_and_true_does_not(tmp_path):
    with pytest.raises(ConfigError, match="holds no checkpoint"):
        train(tmp_path / "run", resume=True)
    assert not (tmp_path / "run").exists()
    source = train(tmp_path / "source")
    tuned = build_trainer(config(tmp_path / "run", resume="auto", weight=str(tmp_path / "source")))
    assert tuned.global_step == 0
    assert_same(tuned, source)


def test_a_used_folder_needs_resume_or_overwrite(tmp_path):
    train(tmp_path / "run")
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="already holds a run"):
        train(tmp_path / "run")
    train(tmp_path / "run", overwrite=True, epoch=1)
    assert len(rows(tmp_path / "run")) == len(scalars(tmp_path / "run")["params/lr"]) == 3
    assert sorted(path.name for path in (tmp_path / "run/model").iterdir()) == ["model_last.pth", "step_3.pth"]
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def test_a_pointcept_checkpoint_resumes_at_its_round(tmp_path):
    first = train(tmp_path / "a", epoch=1)
    state = {f"module.{key}": value for key, value in first.module.state_dict().items()}
    theirs = dict(epoch=1, state_dict=state, optimizer=first.optimizer.state_dict(), best_metric_value=np.float64(0.5))
    torch.save(theirs | dict(scheduler={}, scaler=None), tmp_path / "theirs.pth")
    assert_same(train(tmp_path / "b", resume=True, weight=str(tmp_path / "theirs.pth")), train(tmp_path / "c"))


@pytest.mark.parametrize("name", ["run_format_1", "sharded_run_format_1", "run_format_2", "sharded_run_format_2"])
def test_stored_runs_still_resume(tmp_path, name):
    """Each was stopped after step 4 of `STORED`, the sharded one on two ranks. Never write them again."""
    shutil.copytree(Path(__file__).parents[1] / "data" / name, tmp_path / "old")
    resumed, straight = train(tmp_path / "old", **STORED, resume=True), train(tmp_path / "new", **STORED)
    assert resumed.start_epoch == 1
    assert_same(resumed, straight, tolerance=1e-4)
    assert_same(*(read_weights(tmp_path / run, ema=True) for run in ("old", "new")), tolerance=1e-4)
    assert rows(tmp_path / "old")[-1] == pytest.approx(rows(tmp_path / "new")[-1], rel=1e-4)
    assert [row["step"] for row in rows(tmp_path / "old")] == [1, 2, 3, 4, 5, 6]


def test_newer_formats_are_refused_by_name(tmp_path):
    train_until(1, tmp_path)
    torch.save(torch.load(tmp_path / "model/step_1.pth") | {"format_version": 99}, tmp_path / "model/step_1.pth")
    for changes in (dict(resume="auto"), dict(save_path="new", weight=str(tmp_path / "model/model_last.pth"))):
        with pytest.raises(ConfigError, match="format_version 99"):
            train(**dict(save_path=tmp_path) | changes)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 7}))
    with pytest.raises(ConfigError, match="format_version 7"):
        train(tmp_path, resume=True)
