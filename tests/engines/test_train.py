"""The loop: its order, its arithmetic, and what must not change its result."""

import copy
import random

import numpy as np
import pytest
import torch

from pimm import HookBase
from pimm.engines.hooks.default import PHASES
from pimm.engines.train import Trainer, build_trainer
from pimm.utils.errors import ConfigError, SampleError
from tests.engines.test_resume import BUSY, Counting
from tests.support import Net, Points, assert_same, config, hooks, rows, train


class Recorder(HookBase):
    def __init__(self):
        self.calls, self.batches, self.ids = [], [], []

    def before_step(self):
        self.calls.append("before_step")
        self.batches += copy.deepcopy(self.trainer.comm_info["micro_batches"])
        self.ids.append(self.trainer.sample_ids)


for _phase in set(PHASES) - {"before_step"}:
    setattr(Recorder, _phase, lambda self, *args, phase=_phase: self.calls.append(phase))


class Gambler(HookBase):
    def before_step(self):
        torch.manual_seed(int(np.random.randint(100)) + random.randrange(9))

    before_train = before_epoch = after_backward = after_step = after_epoch = before_step


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        points = Points(augment=True)
        while True:
            yield points[random.randrange(12)]


def test_phases_come_in_order(tmp_path):
    hook = train(tmp_path, hooks=[dict(type=Recorder)]).hooks[0]
    epoch = ["before_epoch", *["before_step", "after_backward", "after_step"] * 3, "after_epoch"]
    assert hook.calls == ["modify_config", "check_setup", "before_train", *epoch, *epoch, "after_train", "close"]


@pytest.mark.parametrize("amp", [False, True])
def test_weights_equal_a_hand_written_loop(tmp_path, amp):
    changes = dict(optimizer=dict(type="AdamW"), scheduler=dict(type="OneCycleLR", max_lr=0.1), clip_grad=0.3)
    changes |= dict(model=dict(type=Net, norm=True), enable_amp=amp, amp_dtype="bfloat16")
    trainer = build_trainer(config(tmp_path, **changes, hooks=hooks(dict(type=Recorder))))
    model = copy.deepcopy(trainer.module)
    trainer.train()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    losses, rates = [], []
    for batch in trainer.hooks[-1].batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=amp):
            loss = model(batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        losses.append(loss.item())
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert_same(trainer, model.state_dict())
    assert [(row["train_batch/loss"], row["params/lr"]) for row in rows(tmp_path)] == list(
        zip(losses, rates, strict=True)
    )


@pytest.mark.parametrize("data", [BUSY["data"], dict(train=dict(type=Endless))], ids=["indexed", "stream"])
def test_workers_and_observers_change_nothing(tmp_path, data):
    changes = BUSY | dict(data=data, max_iter=7, hooks=hooks())
    plain = train(tmp_path / "plain", **changes)
    observers = [dict(type=Gambler), *([dict(type="ClsEvaluator")] if "val" in data else [])]
    for name, other in enumerate([dict(num_worker=1), dict(num_worker=2), dict(hooks=observers)]):
        assert_same(train(tmp_path / str(name), **changes | other), plain)
    assert not torch.equal(*(next(one.module.parameters()) for one in (plain, train("other", **changes, seed=2))))


def test_each_pass_has_every_sample_once_augmented_anew(tmp_path):
    hook = train(tmp_path, data=dict(train=dict(type=Points, augment=True)), hooks=[dict(type=Recorder)]).hooks[0]
    first, second = sum(hook.ids[:3], []), sum(hook.ids[3:], [])
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    noise = torch.cat([batch["x"] - Points().x[batch["index"]] for batch in hook.batches])
    assert len(noise.round(decimals=4).unique(dim=0)) == 24


@pytest.mark.parametrize("empty", [(), range(12)], ids=["unequal", "some-empty"])
@pytest.mark.parametrize("optimizer", [dict(type="SGD", lr=0.1), dict(type="SGD", lr=0.1, fused=True)])
def test_accumulation_changes_only_the_speed(tmp_path, empty, optimizer):
    data = dict(train=dict(type=Points, size=24, augment=True, empty=empty))
    # A step that never reads its counts needs a finite gradient where one is 0.
    shared = dict(data=data, optimizer=optimizer, model=dict(type=Net, safe="fused" in optimizer))
    whole = train(tmp_path / "whole", **shared, batch_size=8)
    for size in (4, 1):
        parts = train(tmp_path / str(size), **shared, batch_size=size, gradient_accumulation_steps=8 // size)
        assert_same(parts, whole, tolerance=1e-6)
        assert len(parts.train_loader) == 3 and parts.samples_seen == whole.samples_seen == 48
        for one, other in zip(rows(tmp_path / str(size)), rows(tmp_path / "whole"), strict=True):
            assert one == pytest.approx(other, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "steps", "rounds"),
    [
        (dict(epoch=4, eval_epoch=2), 12, 2),
        (dict(epoch=2, eval_epoch=100), 6, 2),
        (dict(max_iter=7), 7, 3),
        (dict(batch_size=5), 4, 2),
        (dict(batch_size=50), 2, 2),
        (dict(data=dict(train=dict(type=Counting))), 6, 2),
        (dict(data=dict(train=dict(type=Endless)), max_iter=20), 20, 1),
        (dict(test_only=True), 0, 0),
    ],
)
def test_the_length_of_a_run(tmp_path, changes, steps, rounds):
    trainer = train(tmp_path, **changes, hooks=[dict(type=Recorder)])
    assert (trainer.global_step, trainer.hooks[0].calls.count("after_epoch")) == (steps, rounds)


def test_rounds_do_not_change_the_order(tmp_path):
    assert_same(train(tmp_path / "a", epoch=4, eval_epoch=2), train(tmp_path / "b", epoch=4))


class Norms(HookBase):
    def after_backward(self):
        self.before = self.norm()

    def after_step(self):
        self.after = self.norm()

    def norm(self):
        return float(torch.stack([p.grad.norm() for p in self.trainer.module.parameters()]).norm())


class SmallScale(Trainer):
    def build_scaler(self):
        return torch.amp.GradScaler("cpu", 256, enabled=self.cfg.enable_amp)


def test_after_backward_sees_the_gradient_unscaled_and_unclipped(tmp_path):
    changes = dict(max_iter=1, clip_grad=1e-3, hooks=[dict(type=Norms)], train=dict(type=SmallScale))
    exact = train(tmp_path / "a", **changes).hooks[0]
    half = train(tmp_path / "b", **changes, enable_amp=True, batch_size=2, gradient_accumulation_steps=2).hooks[0]
    assert half.before == pytest.approx(exact.before, rel=0.01) and exact.before > 0.1
    assert exact.after == pytest.approx(1e-3, rel=0.01)


class Failing(Recorder):
    def after_step(self):
        if self.trainer.global_step == 2:
            raise KeyError("oops")


def test_an_error_in_a_hook_is_named_and_everything_closes(tmp_path):
    trainer = build_trainer(config(tmp_path, hooks=hooks(dict(type=Failing), dict(type=Recorder))))
    with pytest.raises(KeyError) as caught:
        trainer.train()
    assert caught.value.__notes__ == ["Raised by the hook Failing in after_step, at step 2."]
    assert [hook.calls[-1] for hook in trainer.hooks[-2:]] == ["close", "close"]
    assert len(rows(tmp_path)) == 2 and "KeyError: 'oops'" in (tmp_path / "train.log").read_text()


class Doubling(HookBase):
    def modify_config(self, cfg):
        cfg.optimizer.lr = 0.2


def test_modify_config_comes_before_building_and_writing(tmp_path):
    train(tmp_path, hooks=hooks(dict(type=Doubling)))
    assert rows(tmp_path)[0]["params/lr"] == 0.2 and "lr=0.2" in (tmp_path / "config.py").read_text()


class OwnStep(Trainer):
    def run_step(self):
        outputs = self.comm_info["model_output_dict"] = self.model(self.comm_info["input_dict"])
        self.optimizer.zero_grad()
        outputs["loss"].backward()
        self.optimizer.step()
        self.scheduler.step()


def test_a_subclass_may_write_its_own_step(tmp_path):
    assert_same(train(tmp_path / "a", train=dict(type=OwnStep)), train(tmp_path / "b"))
    assert [row["train_batch/loss"] for row in rows("a")] == [row["train_batch/loss"] for row in rows("b")]


def test_compile_keeps_the_keys_and_the_result(tmp_path):
    compiled = train(tmp_path / "a", compile=dict(backend="eager"))
    assert compiled.model is not compiled.module
    assert_same(torch.load(tmp_path / "a/model/model_last.pth")["state_dict"], train(tmp_path / "b"))


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__("cannot travel")
        self.handle = lambda: None


class Awkward(Points):
    def __getitem__(self, index):
        if index == 5:
            raise Unpicklable(1, 2)
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_sample_stops_the_run_by_name(tmp_path, workers):
    with pytest.raises(SampleError, match="Sample 5 failed to load: Unpicklable: cannot travel"):
        train(tmp_path, data=dict(train=dict(type=Awkward)), num_worker=workers)
    assert "raise Unpicklable(1, 2)" in (tmp_path / "train.log").read_text()


def test_bad_samples_are_replaced_counted_and_listed(tmp_path):
    data = dict(train=dict(type=Points, broken=[3, 8], augment=True), max_bad_samples=2)
    assert_same(train(tmp_path / "a", data=data), train(tmp_path / "b", data=data, num_worker=2))
    assert rows(tmp_path / "b")[-1]["data/bad_samples"] == 2
    assert all(f"Sample {index} failed" in (tmp_path / "b/train.log").read_text() for index in (3, 8))
    with pytest.raises(SampleError, match="max_bad_samples"):
        train(tmp_path / "c", data=data | dict(max_bad_samples=1))


class Wrong(Net):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, batch):
        return self.outputs(super().forward(batch))


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (lambda outputs: outputs["loss"], "must return a dict"),
        (lambda outputs: {"loss": outputs["cls_logits"]}, r"one element, a mean, and it has shape \(4, 3\)"),
        (lambda outputs: outputs | {"loss_count": -1}, "at least 0"),
    ],
)
def test_a_model_that_breaks_the_contract_is_told_so(tmp_path, outputs, words):
    with pytest.raises((TypeError, ValueError), match=words):
        train(tmp_path, model=dict(type=Wrong, outputs=outputs))


def test_two_live_jobs_cannot_share_a_folder(tmp_path):
    class Intruder(HookBase):
        def after_epoch(self):
            with pytest.raises(ConfigError, match="still running"):
                build_trainer(config(tmp_path / "run", resume="auto"))
            self.was_refused = True

    assert train(tmp_path / "run", hooks=hooks(dict(type=Intruder))).hooks[-1].was_refused


def test_runs_without_a_path_get_folders_of_their_own(tmp_path):
    first, second = (train(None).cfg.save_path for _ in range(2))
    assert first != second and first.startswith("exp/") and rows(first) == rows(second)
