"""`micro_batch_budget` changes the passes, and not the gradient."""

import re

import pytest
import torch
from torch import nn

from pimm.engines.train import Trainer
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import assert_same, config, hooks, rows, run_ranks, train, train_until, weights
from tests.tasks.language.language import LENGTHS, SMALL_MODEL, Tokens, packed_run

SIZES = [3, 40, 5, 7, 2, 9, 30, 4, 6, 8, 1, 12]


class Clouds:
    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        coord = torch.randn(SIZES[index], 3, generator=torch.Generator().manual_seed(index))
        return dict(coord=coord, offset=torch.tensor([len(coord)]))


class CloudStream:
    def __iter__(self):
        return (Clouds()[index] for index in range(comm.get_rank(), len(SIZES), comm.get_world_size()))


class Centred(nn.Module):
    """A point's loss depends on the rest of its cloud. It asks for an exabyte on more than `room` points."""

    def __init__(self, room=1000):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        self.room, self.passes = room, []

    def forward(self, batch):
        clouds = batch["coord"].tensor_split(batch["offset"][:-1].tolist())
        self.passes.append([len(cloud) for cloud in clouds])
        if len(batch["coord"]) > self.room:
            torch.empty(2**60, dtype=torch.uint8)
        centred = torch.cat([cloud - cloud.mean(0) for cloud in clouds])
        return {"loss": (self.layers[1](self.layers[0](centred)) - centred).square().mean(), "loss_count": len(centred)}


CLOUDS = dict(model=dict(type=Centred), data=dict(train=dict(type=Clouds)))
RUNS = {
    "clouds": CLOUDS,
    "mixed": CLOUDS | dict(mix_prob=1),
    "accumulated": CLOUDS | dict(batch_size=2, gradient_accumulation_steps=2),
    "stream": CLOUDS | dict(data=dict(train=dict(type=CloudStream))),
    "packed": packed_run(),
    "padded": dict(model=SMALL_MODEL, data=dict(train=dict(type=Tokens, lengths=LENGTHS), collate="TokenCollator")),
}


def with_budget(path, strategy):
    parallel = dict(strategy=strategy)
    return [weights(train(path / name, **run, micro_batch_budget=20, parallel=parallel)) for name, run in RUNS.items()]


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp2")])
def test_the_weights_are_those_of_whole_batches(tmp_path, ranks, strategy):
    for (name, run), split in zip(RUNS.items(), run_ranks(ranks, with_budget, tmp_path, strategy)[0], strict=True):
        assert_same(split, train(tmp_path / "whole" / name, **run), 2e-5)


def test_only_a_lone_sample_exceeds_the_budget_and_it_is_counted(tmp_path, caplog):
    passes = train(tmp_path / "run", **CLOUDS, epoch=1, micro_batch_budget=20).module.passes
    assert sorted(size for sizes in passes for size in sizes) == sorted(SIZES)
    assert sorted(sizes for sizes in passes if sum(sizes) > 20) == [[30], [40]]
    assert rows(tmp_path / "run")[-1]["data/samples_over_budget"] == 2
    assert "Sample 1 has size 40, above micro_batch_budget=20" in (tmp_path / "run/train.log").read_text()


def test_padding_takes_room():
    loader = Trainer(config("run", **RUNS["padded"], micro_batch_budget=30)).train_loader
    shapes = [batch["tokens"].shape for batch in loader]
    assert max(rows * width for rows, width in shapes) <= 30 and max(rows for rows, _ in shapes) > 1


def test_a_pack_that_is_cut_counts_once(tmp_path):
    run = packed_run() | dict(hooks=hooks(dict(type="SequencePackingPadding", every_n=1)))
    train(tmp_path / "whole", **run)
    train(tmp_path / "cut", **run, micro_batch_budget=20)
    whole, cut = (
        [v for row in rows(tmp_path / name) for k, v in row.items() if "fill" in k] for name in ("whole", "cut")
    )
    assert whole and whole == cut


def test_running_out_of_memory_names_a_budget_under_which_the_run_goes_on(tmp_path):
    run = CLOUDS | dict(model=dict(type=Centred, room=45), batch_size=6, hooks=hooks(every_n_steps=1))
    assert_same(train(tmp_path / "split", **run), train(tmp_path / "whole", **CLOUDS, batch_size=6), 1e-5)
    run["on_out_of_memory"] = "error"
    with pytest.raises(torch.OutOfMemoryError, match=r"Step \d ran out .* has \d+, \d+, .* of sizes \d+, ") as caught:
        train(tmp_path / "run", **run)
    budget = int(re.search(r"micro_batch_budget=(\d+)", str(caught.value))[1])
    finished = train(tmp_path / "run", **run, resume="auto", overwrite=False, micro_batch_budget=budget)
    assert_same(finished, train(tmp_path / "roomy", **CLOUDS, batch_size=6), 1e-5)


def test_it_may_change_at_a_resume(tmp_path):
    train_until(2, tmp_path / "run", **CLOUDS, micro_batch_budget=50)
    resumed = train(tmp_path / "run", **CLOUDS, micro_batch_budget=10, resume=True)
    assert_same(resumed, train(tmp_path / "whole", **CLOUDS), 1e-5)


class OwnLoader(Trainer):
    def build_train_loader(self):
        return [Clouds()[0]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "has no offset, coord"),
        (dict(data=dict(train=dict(type=Clouds), replay=dict(cache_size=2))), "data.replay serves whole"),
        (CLOUDS | dict(train=dict(type=OwnLoader)), "gives whole batches"),
    ],
)
def test_it_is_refused_where_it_cannot_act(changes, cause):
    with pytest.raises(ConfigError, match=cause):
        train("run", **changes, micro_batch_budget=10)
