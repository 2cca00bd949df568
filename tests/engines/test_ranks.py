"""Same maths, and the same run, on several ranks. Each test starts real processes, joined over gloo."""

import math

import pytest
import torch

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.datasets.collate import collate_fn
from pimm.engines.train import Trainer
from pimm.utils import comm
from pimm.utils.errors import CheckpointError, ConfigError, NonFiniteError
from tests.engines.test_resume import BUSY, Counting
from tests.support import (
    Net,
    Points,
    assert_resumes_everywhere,
    assert_same,
    hooks,
    rows,
    run_ranks,
    train,
    train_until,
    weights,
)

FSDP2 = dict(parallel=dict(strategy="fsdp2"))
UNCOUNTED = dict(model=dict(type=Net, counted=False))
# Most samples have no target, so that some ranks, some micro-batches and one whole step have a count of 0.
UNEVEN = dict(
    data=dict(train=dict(type=Points, size=26, augment=True, empty=range(18)), val=dict(type=Points, size=5)),
    batch_size=6,
    gradient_accumulation_steps=1,
    optimizer=dict(type="SGD", lr=0.1, momentum=0.9, weight_decay=0.01),
    clip_grad=0.5,
    hooks=hooks(dict(type="ClsEvaluator")),
)


def trained(path, changes):
    return weights(train(path, **changes))


def stopped(step, path, changes):
    train_until(step, path, **changes)


def assert_same_rows(first, second):
    first, second = rows(first), rows(second)
    assert [sorted(row) for row in first] == [sorted(row) for row in second]
    for one, other in zip(first, second, strict=True):
        assert one == {
            tag: value if value is None else pytest.approx(value, 1e-4, 1e-6) for tag, value in other.items()
        }


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {}),
        (3, dict(gradient_accumulation_steps=2)),
        (2, FSDP2),
        (
            3,
            UNCOUNTED
            | dict(gradient_accumulation_steps=2, data=UNEVEN["data"] | dict(train=dict(type=Points, size=7))),
        ),
        (3, FSDP2 | dict(gradient_accumulation_steps=2)),
        (2, dict(data=dict(train=dict(type=Points, size=1), val=dict(type=Points, size=1)))),
        (2, FSDP2 | dict(data=dict(train=dict(type=Points, size=1), val=dict(type=Points, size=1)))),
        (2, dict(optimizer=dict(type="AdamW", fused=True), data=UNEVEN["data"] | dict(train=dict(type=Points)))),
    ],
    ids=["ddp", "ddp-3", "fsdp2", "uncounted", "fsdp2-3", "empty-share", "fsdp2-empty-share", "fused"],
)
def test_several_ranks_equal_one(tmp_path, ranks, changes):
    results = run_ranks(ranks, trained, tmp_path / "many", UNEVEN | changes)
    for result in results[1:]:
        assert_same(result, results[0])
    assert_same(results[0], train(tmp_path / "one", **UNEVEN | changes), tolerance=1e-5)
    assert_same_rows(tmp_path / "many", tmp_path / "one")
    assert_same(read_weights(tmp_path / "many"), results[0])


def resumes(path, changes):
    assert_resumes_everywhere(path, steps=[1, 3, 4], **changes)


@pytest.mark.parametrize(("ranks", "changes"), [(2, {}), (2, FSDP2), (3, UNCOUNTED | dict(batch_size=6, epoch=3))])
def test_resume_is_exact(tmp_path, ranks, changes):
    run_ranks(ranks, resumes, tmp_path, BUSY | changes)


@pytest.mark.parametrize(
    ("first", "then"),
    [((2, {}), (3, {})), ((2, FSDP2), (3, FSDP2)), ((2, FSDP2), (1, {})), ((1, {}), (2, FSDP2))],
    ids=["ddp", "fsdp2", "sharded-to-whole", "whole-to-sharded"],
)
def test_resume_on_another_number_of_ranks(tmp_path, first, then):
    run_ranks(first[0], stopped, 3, tmp_path / "a", UNEVEN | first[1])
    result = run_ranks(then[0], trained, tmp_path / "a", UNEVEN | then[1] | dict(resume=True))[0]
    assert_same(result, train(tmp_path / "b", **UNEVEN), tolerance=1e-5)
    assert_same_rows(tmp_path / "a", tmp_path / "b")


def test_a_damaged_sharded_checkpoint_is_passed_over(tmp_path):
    straight = run_ranks(2, trained, tmp_path, FSDP2)[0]
    shard = tmp_path / "model/step_6/__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match="__1_0.distcp"):
        read_weights(tmp_path)
    assert_same(run_ranks(2, trained, tmp_path, FSDP2 | dict(resume="auto"))[0], straight)
    assert "Passing over it for step_3" in (tmp_path / "train.log").read_text()


class CountExchanges(HookBase):
    def before_train(self):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        def counted(state, bucket):
            self.count += 1
            return allreduce_hook(state, bucket)

        self.count = 0
        self.trainer.model.register_comm_hook(None, counted)


def exchanges(path):
    trainer = train(path, gradient_accumulation_steps=3, hooks=[dict(type=CountExchanges)])
    return trainer.hooks[0].count, trainer.global_step


def test_inner_micro_batches_exchange_no_gradient(tmp_path):
    assert run_ranks(2, exchanges, tmp_path) == [(2, 2), (2, 2)]


class Ragged(Counting):
    def __init__(self):
        super().__init__(6 + 5 * comm.get_rank())


def ragged(path):
    changes = dict(data=dict(train=dict(type=Ragged)))
    trainer = assert_resumes_everywhere(path, steps=[2, 3], **changes)
    train_until(1, path / "part", **changes)
    return trainer.global_step, weights(trainer)


def test_streams_of_unequal_length_stop_together(tmp_path):
    first, second = run_ranks(2, ragged, tmp_path)
    assert first[0] == second[0] == 6
    assert_same(first[1], second[1])
    assert rows(tmp_path / "straight")[-1]["data/dropped_samples"] == 10
    with pytest.raises(ConfigError, match="number of ranks .* was 2 and is now 1"):
        train(tmp_path / "part", resume=True, data=dict(train=dict(type=Ragged)))


def poisoned(path, changes):
    data = dict(train=dict(type=Points, poisoned=[7]))
    with pytest.raises(NonFiniteError) as caught:
        train(path / "error", **changes, data=data)
    return str(caught.value), weights(train(path / "skip", **changes, data=data, on_nonfinite="skip"))


@pytest.mark.parametrize("changes", [{}, FSDP2, UNCOUNTED], ids=["ddp", "fsdp2", "uncounted"])
def test_a_nan_on_one_rank_reaches_all(tmp_path, changes):
    results, alone = run_ranks(2, poisoned, tmp_path / "many", changes), poisoned(tmp_path / "one", changes)
    assert results[0][0] == results[1][0] == alone[0]
    assert_same(results[1][1], alone[1], tolerance=1e-5)
    assert_same_rows(tmp_path / "many/skip", tmp_path / "one/skip")


class LogsByRank(HookBase):
    def after_step(self):
        self.trainer.log({"rank": torch.tensor(comm.get_rank()), f"only/{comm.get_rank()}": self.trainer.global_step})
        assert (self.trainer.writer is None) == (comm.get_rank() > 0)


def test_any_rank_may_log(tmp_path):
    data = dict(train=dict(type=Points, broken=[2, 5]), max_bad_samples=2)
    changes = dict(hooks=[dict(type=LogsByRank)], data=data)
    result = run_ranks(2, trained, tmp_path / "many", changes)[0]
    assert rows(tmp_path / "many")[1] == {"step": 2, "rank": 0.5, "only/0": 2, "only/1": 2}
    assert rows(tmp_path / "many")[-1]["data/bad_samples"] == 2
    assert_same(result, train(tmp_path / "one", **changes), tolerance=1e-5)


class Listed(Trainer):
    def build_train_loader(self):
        """Two ranks split each batch of 4 into 1 and 3, and one of them has a batch too many."""
        share = [[slice(4)], [slice(1), slice(1, 4)]][comm.get_world_size() - 1][comm.get_rank()]
        batches = [collate_fn([Points()[index] for index in range(at, at + 4)[share]]) for at in (0, 4, 8)]
        return batches + batches[: comm.get_rank()]


def test_ready_batches_of_unequal_size(tmp_path):
    changes = UNCOUNTED | dict(train=dict(type=Listed))
    assert_same(run_ranks(2, trained, tmp_path / "two", changes)[0], train(tmp_path / "one", **changes), 1e-5)
    assert rows(tmp_path / "two")[-1]["train/loss"] == pytest.approx(rows(tmp_path / "one")[-1]["train/loss"])


def refusals(path):
    with pytest.raises(ConfigError, match="batch_size=3 .* multiple of 2"):
        train(path, batch_size=3)
    with pytest.raises(ConfigError, match="sync_bn=True needs CUDA"):
        train(path, sync_bn=True, model=dict(type=Net, norm=True))
    rank = comm.get_rank()
    assert comm.all_gather(rank) == [0, 1] and comm.gather(rank) == ([] if rank else [0, 1])
    assert math.isclose(comm.reduce_dict({"a": torch.tensor(float(rank))})["a"], 0.5)
    return comm.shared_random_seed()


def test_refusals_and_exchanges(tmp_path):
    first, second = run_ranks(2, refusals, tmp_path / "run")
    assert first == second and not (tmp_path / "run").exists()
