"""Parameter groups, and the schedules against their formulas."""

import math

import pytest
import torch

from pimm.optim.optimizers import build_optimizer
from pimm.optim.schedulers import build_scheduler
from pimm.utils.errors import ConfigError
from tests.support import Net


def test_groups_are_positional_and_the_first_keyword_wins():
    entries = [
        dict(keyword="blocks.0", lr_scale=0.5),
        dict(keyword="bias", weight_decay=0),
    ]
    groups = build_optimizer(dict(type="AdamW", lr=0.1, weight_decay=0.2), Net(), entries).param_groups
    found = [(len(group["params"]), group["lr"], group["weight_decay"]) for group in groups]
    assert found == [(1, 0.1, 0.2), (2, 0.05, 0.2), (1, 0.1, 0)]
    with pytest.raises(ConfigError, match=r"param_dicts\[0\].*Did you mean 'weight_decay'"):
        build_optimizer(dict(type="SGD"), Net(), [dict(keyword="bias", weightdecay=0)])


def rates(make):
    optimizer = torch.optim.SGD(Net().parameters(), lr=1.0)
    scheduler, found = make(optimizer), []
    for _ in range(100):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("cfg", "rule"),
    [
        (None, lambda s: 1),
        (dict(type="MultiStepLR", milestones=[0.07, 0.5]), lambda s: 0.1 ** ((s >= 7) + (s >= 50))),
        (
            dict(type="MultiStepWithWarmupLR", milestones=[0.5], warmup_scale=0),
            lambda s: min(s / 5, 1) / 10 ** (s >= 50),
        ),
        (dict(type="PolyLR"), lambda s: (1 - s / 101) ** 0.9),
        (dict(type="ExpLR", gamma=0.5), lambda s: 0.5 ** (s / 100)),
        (dict(type="CosineAnnealingLR", eta_min=0.2), lambda s: 0.6 + 0.4 * math.cos(math.pi * s / 100)),
    ],
)
def test_schedules(cfg, rule):
    assert rates(lambda optimizer: build_scheduler(cfg, optimizer, 100)) == pytest.approx(list(map(rule, range(100))))


@pytest.mark.parametrize("start", [0.2, 20])
def test_one_cycle_is_torch_s(start):
    ours = rates(lambda optimizer: build_scheduler(dict(type="OneCycleLR", max_lr=2, pct_start=start), optimizer, 100))
    assert ours == rates(lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 2, 100, pct_start=0.2))
