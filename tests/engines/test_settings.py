"""What a config or a hook asks for takes effect, or stops the run."""

from pathlib import Path

import pytest
import torch

from pimm import HOOKS, HookBase
from pimm.utils.errors import ConfigError
from tests.support import Net, assert_same, hooks, rows, train


@pytest.mark.parametrize(
    "scheduler",
    [
        dict(type="OneCycleLR", max_lr=0.1),
        dict(type="CosineAnnealingLR"),
        dict(type="WarmupCosineLR", warmup=2, min_lr_ratio=0.1),
        dict(type="PolyLR"),
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_a_group_s_learning_rate_keeps_its_ratio(scheduler):
    class Ratios(HookBase):
        def before_step(self):
            rest, slow = (group["lr"] for group in self.trainer.optimizer.param_groups)
            assert slow == pytest.approx(rest / 10)

    param_dicts = [dict(keyword="blocks.0", lr=0.01)]
    assert train("run", scheduler=scheduler, param_dicts=param_dicts, hooks=[dict(type=Ratios)]).global_step == 6


def test_a_keyword_that_matches_nothing_is_refused():
    with pytest.raises(ConfigError, match="'block.0' matches no parameter"):
        train("run", param_dicts=[dict(keyword="block.0", lr=0.1)])


@pytest.mark.parametrize(("method", "meant"), [("after_iter", "after_step"), ("befor_step", "before_step")])
def test_a_method_that_looks_like_a_phase_is_refused(method, meant):
    misspelt = type("Misspelt", (HookBase,), {method: lambda self: None, "helper": lambda self: None})
    with pytest.raises(ConfigError, match=f"{method} is not a phase.*Did you mean '{meant}'"):
        train("run", hooks=[dict(type=misspelt)])


class Counting(Net, HookBase):
    steps = 0

    def after_step(self):
        self.steps += 1


def test_a_model_that_is_a_hook_gets_its_phases_unasked():
    assert train("run", model=dict(type=Counting)).module.steps == 6


class Negate(HookBase):
    def before_step(self):
        batch = self.trainer.comm_info["input_dict"]
        batch["y"] = -batch["y"]


def test_an_edit_of_the_batch_reaches_every_micro_batch():
    whole = train("whole", hooks=hooks(dict(type=Negate)))
    split = train("split", hooks=hooks(dict(type=Negate)), batch_size=2, gradient_accumulation_steps=2)
    assert_same(split, whole, tolerance=1e-6)


class SometimesZero(HookBase):
    def before_step(self):
        batch = self.trainer.comm_info["input_dict"]
        if torch.rand(()) < 0.5:
            batch["x"] = torch.zeros_like(batch["x"])


class Watching(Net):
    def forward(self, batch):
        vars(self).setdefault("zeroed", []).append(not batch["x"].any())
        return super().forward(batch)


def test_a_random_edit_reaches_later_micro_batches_whatever_it_did_to_the_first():
    settings = dict(epoch=10, batch_size=2, gradient_accumulation_steps=2, hooks=[dict(type=SometimesZero)])
    zeroed = train("run", model=dict(type=Watching), **settings).module.zeroed
    assert len(set(zip(zeroed[::2], zeroed[1::2], strict=True))) == 4


class Reporting(HookBase):
    def after_epoch(self):
        self.trainer.report_metric("fid", 1.0)


def test_a_reported_metric_that_sounds_like_an_error_needs_its_direction():
    with pytest.raises(ConfigError, match="higher or a lower 'fid'"):
        train("run", hooks=[dict(type=Reporting)])


class Replacing(HookBase):
    def before_train(self):
        self.trainer.model = Net()


def test_a_model_that_would_not_be_saved_is_refused():
    with pytest.raises(ConfigError, match="no checkpoint would hold"):
        train("run", hooks=[dict(type=Replacing)])


class Adding(HookBase):
    def modify_config(self, cfg):
        if not any(hook["type"] is Halving for hook in cfg.hooks):
            cfg.hooks.append(dict(type=Halving))


class Halving(HookBase):
    def modify_config(self, cfg):
        cfg.optimizer.lr = 0.05


def test_a_hook_that_another_adds_is_configured_too():
    train("run", hooks=hooks(dict(type=Adding)))
    assert rows("run")[0]["params/lr"] == 0.05


class Chatty(Net):
    def forward(self, batch):
        return super().forward(batch) | {"sigma": torch.tensor([0.5]), "match_rate": 0.25}


def test_every_one_element_output_is_logged_and_a_small_learning_rate_is_readable():
    train("run", model=dict(type=Chatty), optimizer=dict(type="SGD", lr=4e-6))
    first = rows("run")[0]
    assert (first["train_batch/sigma"], first["train_batch/match_rate"]) == (0.5, 0.25)
    assert "Lr: 4.00e-06" in Path("run/train.log").read_text()


def test_a_notebook_s_cell_can_run_twice(monkeypatch):
    monkeypatch.setattr(HOOKS, "_module_dict", dict(HOOKS.module_dict))
    namespace = {"__name__": "__main__", "HOOKS": HOOKS, "HookBase": HookBase}
    for version in (1, 2):
        exec(f"@HOOKS.register_module()\nclass InCell(HookBase):\n    version = {version}", namespace)
    assert HOOKS.get("InCell").version == 2
