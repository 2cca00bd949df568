"""`IterationTimer`, `InformationWriter` and `WandbNamer`."""

import re

import pytest
import torch

from pimm import HookBase
from pimm.config import make_config
from pimm.engines.hooks import logging as logging_hooks
from pimm.engines.hooks.logging import WandbNamer, model_output_scalar_keys, model_output_scalar_value, short_number
from pimm.utils import watchdog
from pimm.utils.errors import ConfigError
from tests.support import Net, Points, hooks, rows, scalars, train, train_until


class Clock:
    now = 0.0


class SlowPoints(Points):
    def __getitem__(self, index):
        Clock.now += 0.25
        return super().__getitem__(index)


class SlowNet(Net):
    steps = 0

    def forward(self, batch):
        self.steps += 1
        Clock.now += 99 if self.steps == 1 else 9
        return super().forward(batch)


class SlowValidation(HookBase):
    evaluates = True

    def after_epoch(self):
        Clock.now += 1000


def lines(folder):
    return re.findall(r"Train: .*", (folder / "train.log").read_text())


def test_the_line_and_its_times(tmp_path, monkeypatch):
    for module in (logging_hooks, watchdog):
        monkeypatch.setattr(module, "perf_counter", lambda: Clock.now)
    changes = dict(model=dict(type=SlowNet), data=dict(train=dict(type=SlowPoints)))
    changes |= dict(hooks=hooks(dict(type=SlowValidation)), epoch=3)
    train_until(5, tmp_path, **changes)
    train(tmp_path, resume=True, **changes)
    text, row = lines(tmp_path), rows(tmp_path)[3]
    figures = f"loss: {row['train_batch/loss']:.4f} mae: {row['train_batch/mae']:.4f} Lr: 0.10000"
    assert "Batch 100.000 (100.000)" in text[0] and "Batch 10.000 (10.000) Remain 00:01:10" in text[1]
    assert text[3] == f"Train: [2/3][1/3] Data 1.000 (1.000) Batch 10.000 (10.000) Remain 00:00:50 {figures}"
    assert "[3/3][1/3] Data 1.000 (1.000) Batch 10.000 (10.000) Remain 00:00:20" in text[6]
    assert "Costliest hooks: SlowValidation 3000.00 s" in (tmp_path / "train.log").read_text()


class Chatty(Net):
    def forward(self, batch):
        outputs = super().forward(batch) | {"name": "text", "match_cost": 1.0, "nothing": None, "flag": True}
        return outputs | ({"rare": torch.tensor([2.0])} if 0 in batch["index"] else {})


def test_thinned_tags_and_whole_means(tmp_path):
    train(tmp_path / "all", model=dict(type=Chatty))
    thinned = [dict(type="InformationWriter", log_frequency=2, step_offset=10)]
    train(tmp_path / "some", model=dict(type=Chatty), hooks=thinned)
    every, some = rows(tmp_path / "all"), rows(tmp_path / "some")
    assert [row["step"] for row in some if "train_batch/loss" in row] == [2, 4, 6] and len(
        lines(tmp_path / "some")
    ) == 3
    assert some[-1]["train/loss"] == pytest.approx(sum(row["train_batch/loss"] for row in every[3:]) / 3)
    assert {tag for tag in some[-1] if tag.startswith("train/")} == {
        f"train/{k}" for k in ("loss", "mae", "rare", "flag", "match_cost")
    }
    assert [step for step, _ in scalars(tmp_path / "some")["params/lr"]] == [12, 14, 16]


def test_scalar_helpers():
    outputs = {
        "loss": torch.tensor(1.0),
        "total_loss": torch.tensor(2.0),
        "sigma": 1,
        "a_match_b": 1,
        "v": torch.ones(2),
    }
    assert model_output_scalar_keys(outputs) == ["loss", "v"]
    assert [model_output_scalar_value(outputs, key) for key in ("loss", "v", "absent")] == [2.0, None, None]


@pytest.mark.parametrize(
    ("value", "text"), [(1500, "1.5K"), (999999, "1M"), (2e9, "2B"), (0.001, "0.001"), (999, "999"), (-2500, "-2.5K")]
)
def test_short_numbers(value, text):
    assert short_number(value) == text


def test_the_run_s_name():
    values = dict(
        model=dict(type="Sonata-v1m1", items=[3, True], keys="k"), data=dict(train=dict(max_len=10**6)), seed=0
    )
    cfg = make_config(values)
    WandbNamer(("model.type", "data.train.max_len", "seed"), extra="fft").modify_config(cfg)
    assert cfg.wandb_run_name == "Sonata-v1m1-1M-0-fft"
    keys = ("model.items.1", "model.keys", "weight", "data.train.max_len")
    WandbNamer(keys, sep="_", format_numbers=False, extra=["a", "b"]).modify_config(cfg)
    assert cfg.wandb_run_name == "True_k_1000000_a_b"
    with pytest.raises(ConfigError, match="Did you mean 'type'"):
        WandbNamer("model.tpye").modify_config(cfg)
    cfg._cli_options.add("wandb_run_name")
    WandbNamer(extra="ignored").modify_config(cfg)
    assert cfg.wandb_run_name == "True_k_1000000_a_b"
