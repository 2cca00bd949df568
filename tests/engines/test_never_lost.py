"""Work is never lost: whatever the hooks are, when validation fails, and on a signal."""

import os
import signal
from pathlib import Path

import pytest
import torch

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.engines.hooks.cls_evaluator import ClsEvaluator
from pimm.utils.errors import SampleError
from tests.support import Net, Points, assert_resumes_everywhere, assert_same, hooks, rows, train

DATA = dict(train=dict(type=Points), val=dict(type=Points, size=5))


def last_step(run):
    return torch.load(f"{run}/model/model_last.pth")["global_step"]


def test_the_last_weights_are_saved_without_any_hook():
    assert_same(train("run", hooks=[]), dict(read_weights("run")))


def test_saving_is_turned_off_by_name():
    train("run", save_checkpoints=False)
    assert not list(Path("run").glob("model/*.pth"))


def test_a_failed_validation_keeps_the_round_and_is_made_up_for():
    evaluated = hooks(dict(type="ClsEvaluator"))
    straight = train("straight", data=DATA, hooks=evaluated)
    with pytest.raises(SampleError):
        train("run", data=DATA | dict(val=dict(type=Points, size=5, broken=[4])), hooks=evaluated)
    assert last_step("run") == 3
    assert_same(train("run", data=DATA, hooks=evaluated, resume=True), straight)
    assert rows("run") == rows("straight")


class Interrupted(ClsEvaluator):
    """Gets a SIGTERM in its first batch, unless a file says that it has had one."""

    evaluates = True
    batches = 0

    def _score(self, model, batch):
        Interrupted.batches += 1
        if not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return super()._score(model, batch)


def test_after_a_signal_the_checkpoint_comes_before_the_rest_of_the_validation():
    settings = dict(data=DATA | dict(val=dict(type=Points, size=50)), hooks=hooks(dict(type=Interrupted)))
    Interrupted.batches = 0
    assert train("run", **settings).was_stopped
    assert Interrupted.batches < 50
    assert last_step("run") == 3
    assert_same(train("run", **settings, resume=True), train("straight", **settings))
    assert rows("run") == rows("straight")


class ThawOnce(HookBase):
    def before_train(self):
        self.trainer.module.blocks[0].requires_grad_(False)

    def before_step(self):
        if self.trainer.global_step == 2:
            self.trainer.module.blocks[0].requires_grad_(True)
            self.trainer.module.blocks[1].eval()


def test_what_a_hook_did_once_to_the_model_survives_a_resume(tmp_path):
    assert_resumes_everywhere(tmp_path, model=dict(type=Net, dropout=0.5), hooks=hooks(dict(type=ThawOnce)))
