"""A loss of two means with different counts gives the same run for any split."""

import pytest
import torch
from torch import nn

from tests.support import assert_same, rows, run_ranks, train, weights


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        x = torch.randn(3 + index, 2, generator=torch.Generator().manual_seed(index))
        return {"x": x, "is_rare": (x[:, 0] > 0) & (index % 3 == 0), "offset": torch.tensor([len(x)])}


class TwoTerms(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def loss_counts(self, batch):
        return {"all_loss": len(batch["x"]), "rare_loss": batch["is_rare"].sum()}

    def forward(self, batch):
        errors = (super().forward(batch["x"]) - 1).square()
        rare = (errors[:, 1] * batch["is_rare"]).sum() / batch["is_rare"].sum().clamp(min=1)
        return {"loss": errors[:, 0].mean() + rare, "all_loss": errors[:, 0].mean(), "rare_loss": rare}


def trained(folder, **changes):
    return train(folder, model=dict(type=TwoTerms), data=dict(train=dict(type=Rows)), **changes)


def on_ranks():
    return weights(trained("ranks", batch_size=2, gradient_accumulation_steps=2))


def test_any_split_gives_the_whole_batch_s_weights_and_losses():
    whole = trained("whole")
    assert_same(trained("accumulated", batch_size=1, gradient_accumulation_steps=4), whole, tolerance=1e-6)
    assert_same(trained("budget", micro_batch_budget=12), whole, tolerance=1e-6)
    assert_same(run_ranks(2, on_ranks)[0], whole, tolerance=1e-6)
    for tag in ("train_batch/loss", "train_batch/rare_loss"):
        expected = [row[tag] for row in rows("whole") if tag in row]
        assert len(expected) == 4
        for folder in ("accumulated", "ranks"):
            assert [row[tag] for row in rows(folder) if tag in row] == pytest.approx(expected, rel=1e-5)
