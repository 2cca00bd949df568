"""Datasets whose samples have different shapes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pimm.datasets.concat import ConcatDataset
from pimm.datasets.loading.buckets import BucketOrder
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.parallel import DataRanks
from pimm.utils.errors import BadFileError, ConfigError
from tests.support import assert_resumes_everywhere, assert_same, rows, run_ranks, train, train_until, weights

LENGTHS = [2, 3, 2, 2, 5, 3, 2, 2, 2, 3, 2]


class Strips(torch.utils.data.Dataset):
    def __init__(self, lengths=LENGTHS, broken=()):
        self.lengths, self.broken = lengths, broken

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        if index in self.broken:
            raise BadFileError("it is cut off", "strips.bin")
        return {"x": torch.full((self.lengths[index],), index + 1.0), "index": index}

    def sample_shapes(self):
        return [(length,) for length in self.lengths]


class Tally(torch.nn.Module):
    """Under SGD at a rate of 1, entry i ends as the total weight that sample i has had."""

    def __init__(self):
        super().__init__()
        self.seen = torch.nn.Parameter(torch.zeros(len(LENGTHS)))

    def forward(self, batch):
        return {"loss": -self.seen[batch["index"]].mean()}


def settings(**changes):
    return dict(model=dict(type=Tally), data=dict(train=dict(type=Strips)), optimizer=dict(type="SGD", lr=1)) | changes


@given(st.lists(st.integers(1, 4), min_size=1, max_size=30), st.integers(1, 7), st.integers(0, 2))
def test_a_pass_has_each_sample_once_in_steps_of_one_shape(lengths, step_size, epoch):
    order = BucketOrder([(length,) for length in lengths], step_size, seed=3)
    steps = [order.indices(epoch, number) for number in reversed(range(order.steps_per_pass))]
    assert sorted(index for step in steps for index in step) == list(range(len(lengths)))
    assert all(len({lengths[index] for index in step}) == 1 and len(step) <= step_size for step in steps)
    sizes = [sum(lengths[index] for index in step) for step in steps]
    assert epoch or sizes[-1] == max(sizes)


def test_passes_differ():
    order = BucketOrder([(1 + index % 2,) for index in range(40)], 4, seed=0)
    first, second = ([order.indices(epoch, number) for number in range(10)] for epoch in (1, 2))
    assert sorted(first) != sorted(second)
    assert [step[0] % 2 for step in first] != [step[0] % 2 for step in second]


def tallied(name, **changes):
    return weights(train(name, **settings(**changes)))


def test_every_sample_weighs_the_same_however_the_batch_is_split():
    expected = {"seen": torch.full((len(LENGTHS),), 2 / 4)}
    assert_same(dict(tallied("whole")), expected, 1e-6)
    assert_same(dict(tallied("parts", batch_size=1, gradient_accumulation_steps=4)), expected, 1e-6)
    assert_same(dict(run_ranks(2, tallied, "ranks")[0]), expected, 1e-6)


def test_a_run_resumes_and_refuses_other_buckets():
    assert_resumes_everywhere(".", [1, 5], **settings(num_worker=1))
    train_until(1, "run", **settings())
    with pytest.raises(ConfigError, match="buckets"):
        train("run", resume=True, **settings(data=dict(train=dict(type=Strips, lengths=LENGTHS[::-1]))))


def test_a_bad_file_is_left_out_and_counts_once():
    trainer = train("run", **settings(data=dict(train=dict(type=Strips, broken=(0, 4)), max_bad_samples=1)))
    assert (weights(trainer)["seen"] == 0).nonzero().flatten().tolist() == [0, 4]
    assert rows("run")[-1]["data/bad_samples"] == 1


def test_joined_datasets_keep_their_buckets():
    joined = ConcatDataset([Strips([2, 3]), [{}], Strips([3])], loop=2)
    assert joined.sample_shapes() == [(2,), (3,), (0, 1), (3,)] * 2


def test_held_out_batches_have_one_shape_and_the_ranks_equally_many():
    loaders = [EvalLoader(Strips(), 3, ranks=DataRanks(rank, 2)) for rank in range(2)]
    first, second = (list(loader.batches()) for loader in loaders)
    assert len(first) == len(second) == len(loaders[0])
    assert sorted(index for batch in first + second for index in batch.ids) == list(range(len(LENGTHS)))
