"""`data.replay` in the trainer."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from pimm.engines.run import timing
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.datasets.loading.test_buckets import LENGTHS, Strips, Tally
from tests.engines.test_resume import Counting, Seekable
from tests.engines.test_train import Recorder
from tests.support import (
    Net,
    Points,
    assert_resumes_everywhere,
    assert_same,
    config,
    hooks,
    rows,
    run_ranks,
    train,
    train_until,
    weights,
)

TIMINGS = ["wait_time"]


def jitter(batch, most=3):
    return [batch | {"x": batch["x"] + 0.1 * torch.randn(4)} for _ in range(random.randint(0, most))]


def replayed(dataset=None, **replay):
    replay = dict(cache_size=4, augment=dict(type="duplicate_batches", n=2)) | replay
    return dict(data=dict(train=dataset or dict(type=Points, augment=True), replay=replay))


def test_each_sample_comes_n_times_a_pass(tmp_path):
    changes = replayed(concat_size=2, augment=dict(type="duplicate_batches", n=3))
    trainer = train(tmp_path, **changes, hooks=hooks(dict(type=Recorder)), scheduler=dict(type="PolyLR"))
    ids, last = trainer.hooks[-1].ids, rows(tmp_path)[-1]
    assert trainer.global_step == trainer.cfg.scheduler.total_steps == 18 and {len(own) for own in ids} == {4}
    assert Counter(sum(ids[:9], [])) == Counter(sum(ids[9:], [])) == dict.fromkeys(range(12), 3)
    assert ids == [batch["index"].tolist() for batch in trainer.hooks[-1].batches]
    assert (last["replay/fresh_batches"], last["replay/replayed_batches"], trainer.samples_seen) == (12, 24, 72)
    assert rows(tmp_path)[0]["replay/cache_fill"] == 1 and last["replay/wait_time"] >= 0
    assert_same(train(tmp_path / "more", **changes, num_worker=2, scheduler=dict(type="PolyLR")), trainer)


@pytest.mark.parametrize(
    "changes",
    [
        replayed() | dict(model=dict(type=Net, dropout=0.3)),
        replayed(augment=dict(type="duplicate_batches_random", n=2.5), concat_size=2)
        | dict(gradient_accumulation_steps=2, eval_epoch=1),
        replayed(augment=dict(type=jitter), max_bytes=600) | dict(max_iter=9, steps=[1, 3, 4, 5, 6]),
        replayed(dict(type=Counting)) | dict(steps=[1, 4, 6, 7]),
        replayed(dict(type=Seekable, size=18)) | dict(steps=[1, 3, 5, 7, 8, 9, 12]),
    ],
    ids=["indexed", "fractional", "own-function", "stream", "seekable"],
)
def test_resume_is_exact(tmp_path, changes):
    assert_resumes_everywhere(tmp_path, without=TIMINGS, **changes)


class Noted(Points):
    def __getitem__(self, index):
        with open("loads", "a") as file:
            print(index, file=file)
        return super().__getitem__(index)


def test_the_checkpoint_holds_positions_and_only_cached_batches_are_read_again(tmp_path):
    changes = replayed(dict(type=Noted, size=40)) | dict(epoch=1, batch_size=1)
    train_until(50, tmp_path, **changes)
    assert "tensor" not in repr(torch.load(tmp_path / "model/model_last.pth")["loader"])
    Path("loads").unlink()
    needed = set(sum(train(tmp_path, **changes, resume=True, hooks=[dict(type=Recorder)]).hooks[0].ids, []))
    assert set(map(int, Path("loads").read_text().split()[: len(needed)])) == needed


def on_ranks(path):
    fractional = replayed(dict(type=Points, size=24), augment=dict(type="duplicate_batches_random", n=1.5))
    results = []
    for name, changes in [("known", fractional), ("unknown", replayed(augment=jitter) | dict(max_iter=8))]:
        changes |= dict(hooks=hooks(dict(type=Recorder)))
        trainer = assert_resumes_everywhere(path / name, steps=[2, 5], without=TIMINGS, **changes)
        results.append((trainer.global_step, weights(trainer), trainer.hooks[-1].ids))
    train_until(2, path / "part", **fractional)
    return results


def test_ranks(tmp_path):
    first, second = run_ranks(2, on_ranks, tmp_path)
    assert [own[0] for own in first] == [own[0] for own in second] == [18, 8]
    assert_same(first[1][1], second[1][1])
    assert not set(sum(first[0][2][:9], [])) & set(sum(second[0][2][:9], []))
    with pytest.raises(ConfigError, match="number of ranks .* was 2"):
        changes = replayed(dict(type=Points, size=24), augment=dict(type="duplicate_batches_random", n=1.5))
        train(tmp_path / "part", resume=True, **changes)


def bucketed(path, **changes):
    """The weight that each sample has had, and the shape of each of this rank's micro-batches."""
    replay = dict(concat_size=changes.pop("concat_size", 1), max_bytes=150)
    changes = replayed(dict(type=Strips), **replay) | dict(model=dict(type=Tally)) | changes
    changes |= dict(optimizer=dict(type="SGD", lr=1), hooks=hooks(dict(type=Recorder)))
    trainer = assert_resumes_everywhere(path, steps=[2], without=TIMINGS, **changes)
    return weights(trainer)["seen"], [batch["x"].shape[1] for batch in trainer.hooks[-1].batches]


def test_buckets_keep_their_weights_and_the_ranks_draw_from_the_same(tmp_path):
    expected = torch.full((len(LENGTHS),), 2 * 2 / 4)  # Two passes, two copies and a batch of four.
    torch.testing.assert_close(bucketed(tmp_path / "one")[0], expected)
    first, second = run_ranks(2, bucketed, tmp_path / "two")
    torch.testing.assert_close(first[0], expected)
    assert first[1] == second[1]


def test_only_entries_of_one_bucket_are_joined(tmp_path):
    seen, _ = bucketed(tmp_path, concat_size=2, gradient_accumulation_steps=2, max_iter=40)
    assert seen.min() > 0 and seen.max() - seen.min() <= 2 / 8 + 1e-6  # The last pass is not finished.


@pytest.mark.parametrize(
    ("replay", "words"),
    [
        (dict(cache_sise=3), "data.replay: unknown argument 'cache_sise'. Did you mean 'cache_size'"),
        (dict(cache_size=0), "cache_size=0"),
        (dict(concat_size=3), "concat_size=3 must divide"),
        (dict(augment=dict(type="duplicate_batch", n=2)), "Did you mean 'duplicate_batches'"),
        (dict(augment=dict(type="duplicate_batches")), "missing argument 'n'"),
        (dict(augment=dict(type="duplicate_batches", n=0)), "n=0"),
        (dict(augment=dict(type=jitter)), "Set max_iter"),
    ],
)
def test_wrong_settings(tmp_path, replay, words):
    with pytest.raises(ConfigError, match=words):
        build_trainer(config(tmp_path / "run", **replayed(**replay)))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (replayed(dict(type=Points, broken=[3])), "data.replay: fetching from the source failed. Sample 3"),
        (replayed(augment=jitter, copies=9), "data.replay: .*augment function failed: .* copies=9"),
    ],
)
def test_failures_name_their_stage(tmp_path, changes, words):
    with pytest.raises(RuntimeError, match=words) as caught:
        train(tmp_path, **changes)
    assert caught.value.__cause__ is not None


@pytest.mark.parametrize(("changes", "words"), [({}, "replay each batch 4.0 times"), (replayed(), "8.0 copies")])
def test_waiting_for_data_is_said_once(tmp_path, monkeypatch, changes, words):
    measure = timing.slowdown_by_data
    timings = {"loading": [20, 35, 5], "stepping": [20, 9, 1], "logging": [20, 1, 1]}
    monkeypatch.setattr(timing, "slowdown_by_data", lambda _: measure(timings))
    train(tmp_path, **changes)
    log = (tmp_path / "train.log").read_text()
    assert log.count("75% of the time goes on waiting for data. Raise num_worker") == 1 and words in log
