"""The promises hold, or the run says why not, for a user's own loader, step, stream and meddling hooks."""

import itertools
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

from pimm import HookBase
from pimm.datasets.collate import collate_fn
from pimm.engines.train import Trainer
from pimm.utils.errors import ConfigError
from tests.engines.test_resume import BUSY, Drift
from tests.engines.test_train import Endless, OwnStep, Recorder
from tests.support import Net, Points, assert_resumes_everywhere, assert_same, hooks, rows, scalars, train, train_until


def with_loader(make):
    class Own(Trainer):
        def build_train_loader(self):
            return make()

    return dict(train=dict(type=Own))


class CountsItsPass:
    """Its state at the end of a pass says that all of it is given. Only the next `__iter__` starts again."""

    def __init__(self, batched=False):
        self.given = self.start = 0
        samples = list(map(Points().__getitem__, range(12)))
        self.items = [collate_fn(samples[at : at + 4]) for at in (0, 4, 8)] if batched else samples

    def __iter__(self):
        self.given, self.start = self.start, 0
        for item in self.items[self.given :]:
            self.given += 1
            yield item

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = self.start = state["given"]


class NominalEpoch(Endless):
    def __len__(self):
        return 12


def persistent():
    return DataLoader(Points(augment=True), 4, shuffle=True, num_workers=1, persistent_workers=True)


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        (with_loader(persistent) | dict(epoch=4, eval_epoch=2, steps=[4, 6, 8]), 12),
        (with_loader(lambda: CountsItsPass(batched=True)), 6),
        (dict(data=dict(train=dict(type=CountsItsPass))), 6),
        (with_loader(lambda: DataLoader(NominalEpoch(), 4)), 6),
        (dict(data=dict(train=dict(type=NominalEpoch))), 6),
    ],
    ids=["persistent-rounds", "loader-state", "stream-state", "endless-loader", "endless-stream"],
)
def test_odd_sources_end_and_resume(tmp_path, changes, steps):
    assert assert_resumes_everywhere(tmp_path, **changes).global_step == steps


class Short(NominalEpoch):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 8)


def test_a_stream_that_ends_early_is_reported_once(tmp_path, caplog):
    train(tmp_path, data=dict(train=dict(type=Short)))
    assert caplog.text.count("ends before its __len__") == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (with_loader(lambda: DataLoader(Points(), 4)) | dict(mix_prob=0.5), "mix_prob has no effect"),
        (dict(train=dict(type=OwnStep), hooks=[dict(type="GradientNormLogger")]), "after_backward never runs"),
        (dict(train=dict(type=OwnStep), gradient_accumulation_steps=3), "reads only the first"),
        (dict(train=dict(type=OwnStep), clip_grad=1.0), "does not clip"),
    ],
)
def test_a_setting_that_a_subclass_passes_by_is_refused(tmp_path, changes, words):
    with pytest.raises(ConfigError, match=words):
        train(tmp_path, **changes)


def test_an_own_step_keeps_its_schedule_and_cannot_lose_batches(tmp_path):
    for name, kind in [("ours", Trainer), ("own", OwnStep)]:
        for length in (dict(), dict(epoch=3, resume=True)):
            train(tmp_path / name, train=dict(type=kind), scheduler=dict(type="PolyLR"), **length)
    assert rows(tmp_path / "own") == rows(tmp_path / "ours")
    with pytest.raises(ConfigError, match="micro_batches"):
        train(tmp_path / "other", train=dict(type=OwnStep), gradient_accumulation_steps=2)


class Curriculum(HookBase):
    def before_train(self):
        self.trainer.writer.add_scalar("once", 1, 0)

    def before_epoch(self):
        self.trainer.train_loader.dataset.augment = self.trainer.epoch > 0
        self.trainer.optimizer.param_groups[0]["lr"] *= 0.5


def test_a_hook_that_changes_the_dataset_and_the_rate(tmp_path):
    changes = dict(hooks=hooks(dict(type=Curriculum)))
    straight = assert_resumes_everywhere(tmp_path, steps=[2, 3, 5], **changes)
    assert scalars(tmp_path / "stopped-5") == scalars(tmp_path / "straight")
    assert_same(train(tmp_path / "workers", **changes, num_worker=1), straight)


def test_batches_keep_their_layout_through_workers(tmp_path):
    def collate(samples):
        images = {f"{size}": torch.zeros(4, 2, 2, size).permute(0, 3, 1, 2) for size in (1, 3)}
        return collate_fn(samples) | images

    changes = dict(data=dict(train=dict(type=Points), collate=collate), hooks=[dict(type=Recorder)], max_iter=1)
    first, second = (train(tmp_path / f"{n}", **changes, num_worker=n).comm_info["input_dict"] for n in (0, 1))
    assert [value.stride() for value in first.values()] == [value.stride() for value in second.values()]


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0][1] = torch.nn.LazyBatchNorm1d()


def test_lazy_buffers(tmp_path):
    assert train(tmp_path, model=dict(type=Lazy)).module.blocks[0][1].num_batches_tracked == 6


def test_a_hook_keeps_its_state_when_its_sibling_goes(tmp_path):
    first, second = dict(type=Drift), dict(type=Drift, scale=0.02)
    stopped = train_until(2, tmp_path, hooks=hooks(first, second))
    resumed = train(tmp_path, resume=True, test_only=True, hooks=hooks(second))
    assert resumed.hooks[3].total == stopped.hooks[4].total != stopped.hooks[3].total


def test_a_fine_tuning_run_resumes_from_its_own_checkpoint(tmp_path):
    train(tmp_path / "pretrained")
    changes = dict(weight=str(tmp_path / "pretrained/model/model_last.pth"), epoch=3)
    train_until(4, tmp_path / "a", **changes)
    assert_same(train(tmp_path / "a", **changes, resume=True), train(tmp_path / "b", **changes))


def test_testing_an_older_checkpoint_cannot_rewind_the_run(tmp_path):
    train(tmp_path)
    with pytest.raises(ConfigError, match="would rewind"):
        train(tmp_path, test_only=True, resume=True, weight=str(tmp_path / "model/step_3.pth"))
    assert len(rows(tmp_path)) == 6


class Large(HookBase):
    def after_epoch(self):
        self.trainer.report_metric("large", 99)


def test_another_figure_starts_its_own_best(tmp_path):
    train_until(4, tmp_path, data=BUSY["data"], hooks=hooks(dict(type=Large)), batch_size=8)
    resumed = train(tmp_path, data=BUSY["data"], hooks=hooks(dict(type="ClsEvaluator")), batch_size=8, resume=True)
    assert torch.load(tmp_path / "model/model_best.pth")["best_metric_value"] == resumed.best_metric_value <= 1


class LongTest(HookBase):
    def __init__(self, is_interrupted):
        self.is_interrupted = is_interrupted

    def after_train(self):
        if self.is_interrupted:
            os.kill(os.getpid(), signal.SIGTERM)
        self.trainer.log({"tested": 1})


def test_a_signal_ends_after_train_at_once_and_a_resume_repeats_it(tmp_path):
    assert train(tmp_path, hooks=hooks(dict(type=LongTest, is_interrupted=True))).was_stopped
    assert "tested" not in rows(tmp_path)[-1]
    train(tmp_path, resume=True, hooks=hooks(dict(type=LongTest, is_interrupted=False)))
    assert [row["step"] for row in rows(tmp_path) if "tested" in row] == [6]
