import math

import pytest
import torch
from torch import nn

from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import assert_resumes_everywhere, config, hooks, rows, train
from tests.tasks.diffusion.denoising import Call

ADAMW = dict(type="AdamW", lr=0.1, weight_decay=0.5)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale, self.head = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3)
        self.cls_token, self.gamma = nn.Parameter(torch.ones(1, 4)), nn.Parameter(torch.ones(1, 4))
        self.shift = nn.Parameter(torch.ones(4))

    def forward(self, batch):
        hidden = self.scale(self.body(batch["x"])) * self.gamma + self.cls_token + self.shift
        return {"loss": (self.head(hidden) - batch["y"]).square().mean()}


def options(trainer, key):
    """Each parameter's value of an optimizer option."""
    values = {parameter: group[key] for group in trainer.optimizer.param_groups for parameter in group["params"]}
    return {name: values[parameter] for name, parameter in trainer.module.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "spared"),
    [
        ("bias", {"body.bias", "scale.bias", "head.bias"}),
        ("norm", {"scale.weight", "scale.bias"}),
        ("gamma", {"gamma"}),
        ("token", {"cls_token"}),
        ("ndim_1", {"body.bias", "scale.weight", "scale.bias", "head.bias", "shift"}),
    ],
)
def test_each_rule_spares_its_parameters(tmp_path, kind, spared):
    rules = {f"exclude_{rule}_from_wd": rule == kind for rule in ("bias", "norm", "gamma", "token", "ndim_1")}
    listed = hooks(dict(type="WeightDecayExclusion", **rules))
    trainer = train(tmp_path / "run", model=dict(type=Parts), optimizer=ADAMW, hooks=listed, max_iter=1)
    assert {name for name, decay in options(trainer, "weight_decay").items() if not decay} == spared


@pytest.mark.parametrize(
    "scheduler", [dict(type="OneCycleLR", max_lr=[0.1, 0.01]), dict(type="PolyLR"), dict(type="CosineAnnealingLR")]
)
def test_spared_parameters_keep_their_rates(tmp_path, scheduler):
    changes = dict(model=dict(type=Parts), optimizer=ADAMW, scheduler=scheduler)
    changes["param_dicts"] = [dict(keyword="head", lr=0.01)]
    rates = []
    for listed in ([], [dict(type="WeightDecayExclusion")]):
        watch = Call(lambda trainer: options(trainer, "lr"))
        rates.append(train(tmp_path / str(len(listed)), hooks=hooks(*listed, watch), **changes).hooks[-1].results)
    assert rates[0] == rates[1]


def test_the_schedule_is_a_cosine_that_leaves_excluded_groups_alone(tmp_path):
    listed = [dict(type="WeightDecaySchedular"), dict(type="WeightDecayExclusion")]
    listed.append(Call(lambda trainer: options(trainer, "weight_decay")))
    fixed = [dict(keyword="head", weight_decay=0.3)]
    trainer = train(tmp_path / "run", model=dict(type=Parts), optimizer=ADAMW, param_dicts=fixed, hooks=hooks(*listed))
    expected = pytest.approx([0.2 - 0.16 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)])
    used = trainer.hooks[-1].results
    assert [step["body.weight"] for step in used] == expected
    assert [row["params/wd"] for row in rows(tmp_path / "run")] == expected
    assert {(step["head.weight"], step["body.bias"], step["head.bias"]) for step in used} == {(0.3, 0, 0)}


def test_both_resume_exactly(tmp_path):
    listed = hooks(dict(type="WeightDecayExclusion"), dict(type="WeightDecayScheduler"))
    scheduler = dict(type="OneCycleLR", max_lr=0.1)
    assert_resumes_everywhere(tmp_path, model=dict(type=Parts), optimizer=ADAMW, scheduler=scheduler, hooks=listed)


def test_an_optimizer_without_decay_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Rprop has no weight_decay"):
        build_trainer(config(tmp_path / "run", optimizer=dict(type="Rprop"), hooks=[dict(type="WeightDecayScheduler")]))


def test_the_cosine_may_span_a_part_of_the_run():
    train("run", hooks=hooks(dict(type="WeightDecayScheduler", base_value=0.0, final_value=0.2, warmup_ratio=0.5)))
    assert [row["params/wd"] for row in rows("run")] == pytest.approx([0, 0.05, 0.15, 0.2, 0.2, 0.2])
