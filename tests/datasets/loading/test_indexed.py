"""The order, collation, seeding and mixing of the training loader."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pimm.datasets.collate import collate_fn
from pimm.datasets.loading.feed import Batching
from pimm.datasets.loading.indexed import TrainLoader
from pimm.datasets.loading.order import ShuffledOrder, permute
from pimm.parallel import DataRanks


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_the_network_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


@pytest.mark.parametrize("size", [1000, 10**12])
def test_any_stretch_of_the_order_can_be_sought(size):
    whole = ShuffledOrder(size, 3).slots(5, 0, 1000)
    assert ShuffledOrder(size, 3).slots(5, 900, 910) == whole[900:910] != ShuffledOrder(size, 3).slots(6, 900, 910)
    assert abs(np.corrcoef(whole[:-1], whole[1:])[0, 1]) < 0.1 and 0.45 < np.mean(whole) / size < 0.55


def test_the_order_is_part_of_the_checkpoint_format():
    assert ShuffledOrder(10, 0).slots(0, 0, 10) == [0, 7, 5, 1, 4, 6, 8, 2, 9, 3]
    assert ShuffledOrder(10**9, 0).slots(1, 5, 8) == [931665857, 286280180, 712805785]


def test_clouds_are_concatenated_and_others_stacked():
    clouds = [
        {"coord": np.zeros((n, 3), np.float32), "offset": torch.tensor([n]), "name": f"c{n}", "view": {"offset": [1]}}
        for n in (120, 80, 300)
    ]
    batch = collate_fn(clouds)
    assert batch["offset"].tolist() == [120, 200, 500] and batch["view"]["offset"].tolist() == [1, 2, 3]
    assert batch["coord"].shape == (500, 3) and batch["name"] == ["c120", "c80", "c300"]
    views = collate_fn([{"global_coord": torch.zeros(n, 3), "global_offset": torch.tensor([n])} for n in (3, 4)])
    assert views["global_offset"].tolist() == [3, 7]
    stacked = collate_fn([{"image": torch.zeros(2, 2, dtype=torch.uint8), "label": 1}] * 3)
    assert (stacked["image"].shape, stacked["image"].dtype, stacked["label"].tolist()) == (
        (3, 2, 2),
        torch.uint8,
        [1] * 3,
    )
    with pytest.raises(ValueError, match="'x'.*'offset'"):
        collate_fn([{"x": torch.zeros(2)}, {"x": torch.zeros(3)}])
    with pytest.raises(ValueError, match="only some samples have y"):
        collate_fn([{"x": 1}, {"x": 1, "y": 2}])


class RarelyRandom:
    def __init__(self, uses_torch):
        self.uses_torch = uses_torch

    def __len__(self):
        return 400

    def __getitem__(self, index):
        draw = {17: random.random, 18: np.random.rand, 19: lambda: torch.rand(()).item()}.get(index, float)
        return {"value": draw() + (torch.rand(()).item() if self.uses_torch else 0)}


@pytest.mark.parametrize("seed", range(2))
def test_draws_random_is_accepted_and_changes_nothing(seed):
    careful = RarelyRandom(seed % 2)
    careful.draws_random = True
    lazy, eager = (list(TrainLoader(dataset, Batching(8, seed=seed))) for dataset in (RarelyRandom(seed % 2), careful))
    torch.testing.assert_close(lazy, eager, rtol=0, atol=0)


class Clouds:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        size = 2 + index % 3
        return {"id": torch.full((size,), index), "instance": torch.arange(size) - 1, "offset": torch.tensor([size])}


def merged_clouds(world_size, accumulation):
    steps = [[] for _ in range(10)]
    for rank in range(world_size):
        batching = Batching(6 // accumulation, accumulation, mix_prob=0.5, ranks=DataRanks(rank, world_size))
        for clouds, step in zip(steps, TrainLoader(Clouds(), batching).steps(0, 0), strict=True):
            for data in (batch.data for batch in step.micro_batches if batch.samples):
                ids, instances = (data[key].tensor_split(data["offset"][:-1]) for key in ("id", "instance"))
                clouds += [own.unique().tolist() for own in ids]
                assert all(len(own[own >= 0].unique()) == (own >= 0).sum() for own in instances)
    return [sorted(clouds) for clouds in steps]


def test_mixing_pairs_the_same_samples_however_the_batch_is_split():
    alone = merged_clouds(1, 1)
    assert {len(clouds) for clouds in alone} == {3, 6}
    assert merged_clouds(2, 1) == merged_clouds(1, 2) == merged_clouds(3, 2) == alone
