"""Draws a combination of features, and holds it to the plain run. PIMM_DRAWS=500 draws more of them.

Same run: workers, observers and a stop at any step change no bit. Same maths: ranks, meshes, accumulation, budgets,
packing, fusing and memory format change the weights by no more than rounding does.
"""

import os
import random
from typing import NamedTuple

import pytest
import torch
from torch import nn

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.parallel import DataRanks
from tests.support import assert_same, hooks, rows, run_ranks, train, train_until

DRAWS = int(os.environ.get("PIMM_DRAWS", 36))
SAMPLES, STEPS = 12, 5


class Draw(NamedTuple):
    seed: int
    ranks: int
    strategy: str
    accumulation: int
    workers: int
    data: str
    replay: bool
    ema: bool
    amp: str | None
    fused: bool
    freezes: bool
    channels_last: bool
    stop: int
    mesh: str | None
    budget: int | None
    recomputes: bool
    init: str | None

    @classmethod
    def of(cls, seed):
        choices = [[1, 2, 2, 3], ["ddp", "fsdp2"], [1, 2], [0, 1, 2], ["indexed", "indexed", "packed", "stream"]]
        choices += [[False, False, True], [False, True], [None, None, "bfloat16", "float16"], *[[False, True]] * 3]
        choices += [range(1, STEPS + 1), [None, None, "replicate", "tensor"], [None, 7], [False, True], [None, "meta"]]
        return cls(seed, *map(random.Random(seed).choice, choices))


class Clouds:
    """From 1 to 4 points, each a small image. Some have no label."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        size = 1 + index % 4
        coord = torch.randn(size, 8, generator=torch.Generator().manual_seed(index)) + 0.1 * torch.randn(size, 8)
        return dict(coord=coord, labelled=coord[:, 0] > -0.5, offset=torch.tensor([size]))


class CloudStream:
    """Takes turns with the other ranks. Its samples depend on their index alone."""

    def bind_run(self, cfg, model):
        self.ranks = DataRanks.of(cfg)

    def __iter__(self):
        for index in range(self.ranks.rank, 36, self.ranks.size):
            torch.manual_seed(index)
            yield Clouds()[index]


class Model(nn.Module):
    def __init__(self, channels_last):
        super().__init__()
        layers = (
            [nn.Conv2d(2, 4, 2), nn.Flatten(), nn.Tanh()],
            [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)],
            [nn.LayerNorm(4), nn.Linear(4, 1)],
        )
        self.blocks = nn.ModuleList(nn.Sequential(*block) for block in layers)
        self.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)

    def forward(self, batch):
        features, count = batch["coord"].reshape(-1, 2, 2, 2), batch["labelled"].sum()
        for block in self.blocks:
            features = block(features)
        errors = (features[:, 0].float() - batch["coord"][:, 1]).square() * batch["labelled"]
        return {"loss": errors.sum() / count.clamp(min=1) / 100, "loss_count": count}


class Freeze(HookBase):
    def before_step(self):
        for number, block in enumerate(self.trainer.module.blocks):
            block.requires_grad_(self.trainer.global_step % 4 != number)


def settings(draw, is_plain=False):
    """The plain run has the same steps, on one rank in one micro-batch, unfused and in the default layout."""
    data = dict(train=dict(type=CloudStream if draw.data == "stream" else Clouds), val=dict(type=Clouds))
    if draw.data == "packed":
        data["packing"] = dict(capacity=5)
    if draw.replay:
        data["replay"] = dict(cache_size=3, augment=dict(type="duplicate_batches", n=2))
    listed = [dict(type="ModelEMA")] * draw.ema + [dict(type=Freeze)] * draw.freezes
    accumulation = 1 if is_plain else draw.accumulation
    parallel = dict(strategy=draw.strategy)
    if draw.mesh == "tensor" and draw.ranks > 1:
        parallel |= dict(tensor=draw.ranks, init=draw.init, plan={"blocks.1.0": "colwise", "blocks.1.2": "rowwise"})
    elif draw.strategy == "fsdp2":
        parallel |= dict(init=draw.init, replicate=draw.ranks if draw.mesh == "replicate" else 1)
    return dict(
        seed=draw.seed,
        model=dict(type=Model, channels_last=draw.channels_last and not is_plain),
        data=data,
        max_iter=STEPS,
        batch_size=SAMPLES // accumulation,
        gradient_accumulation_steps=accumulation,
        batch_size_val=24,
        optimizer=dict(type="AdamW", lr=0.01, eps=1e-3, fused=draw.fused and not is_plain),
        scheduler=dict(type="PolyLR"),
        clip_grad=0.02,
        enable_amp=draw.amp is not None,
        amp_dtype=draw.amp or "float16",
        parallel=parallel,
        micro_batch_budget=None if is_plain or draw.replay else draw.budget,
        checkpoint_activations=draw.recomputes and not is_plain,
        hooks=hooks(*listed, dict(type="AnswerEvaluator", is_ema=draw.ema)),
    )


def straight_and_stopped(path, draws):
    for draw in draws:
        changes, folder = settings(draw), path / str(draw.seed)
        try:
            train(folder / "straight", **changes)
            train_until(draw.stop, folder / "stopped", **changes, num_worker=draw.workers)
            observed = [*changes["hooks"], dict(type="GradientNormLogger")]
            train(folder / "stopped", **changes | dict(hooks=observed), num_worker=draw.workers, resume=True)
        except Exception as error:
            raise RuntimeError(str(draw)) from error


def compare(path, draw):
    runs = [path / name for name in ("straight", "stopped", "plain")]
    assert rows(runs[0], ["wait_time"]) == rows(runs[1], ["wait_time", "grad_norm"])
    assert_same(*(read_weights(run, draw.ema) for run in runs[:2]))
    if not draw.replay:  # Which deals out other batches on other ranks.
        train(runs[2], **settings(draw, is_plain=True))
        assert_same(*(read_weights(run, draw.ema) for run in runs[::2]), tolerance=1e-2 if draw.amp else 2e-5)


@pytest.mark.parametrize("first", range(0, DRAWS, 12))
def test_any_combination_equals_the_plain_run(tmp_path, first):
    draws = [Draw.of(seed) for seed in range(first, min(first + 12, DRAWS))]
    for ranks in {draw.ranks for draw in draws}:
        run_ranks(ranks, straight_and_stopped, tmp_path, [draw for draw in draws if draw.ranks == ranks])
    for draw in draws:
        try:
            compare(tmp_path / str(draw.seed), draw)
        except AssertionError as error:
            raise AssertionError(str(draw)) from error
