import pytest
import torch

from pimm.optim.schedulers import build_scheduler
from pimm.utils.errors import ConfigError


def rates(build):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, seen = build(optimizer), []
    for _ in range(40):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (dict(type="WarmupLinearLR", warmup=0.1), "linear", {}),
        (dict(type="WarmupCosineLR", warmup=4), "cosine", {}),
        (dict(type="WarmupCosineLR", warmup=4, min_lr_ratio=0.2), "cosine_with_min_lr", dict(min_lr_rate=0.2)),
        (
            dict(type="WarmupStableDecayLR", warmup=4),
            "warmup_stable_decay",
            dict(num_decay_steps=8, decay_type="linear"),
        ),
    ],
)
def test_warm_up_schedules_are_those_of_transformers(ours, name, options):
    get_scheduler = pytest.importorskip("transformers").get_scheduler
    expected = rates(lambda optimizer: get_scheduler(name, optimizer, 4, 40, options))
    assert rates(lambda optimizer: build_scheduler(dict(ours), optimizer, 40)) == pytest.approx(expected)


def test_a_warm_up_longer_than_the_run_is_refused():
    with pytest.raises(ConfigError, match="warmup=100 .* 40 steps"):
        rates(lambda optimizer: build_scheduler(dict(type="WarmupCosineLR", warmup=100), optimizer, 40))
