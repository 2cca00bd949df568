"""Faults in a step, and the step that never waits for its device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from pimm import HookBase
from pimm.engines.loop import sync
from pimm.engines.train import build_trainer
from pimm.utils.errors import NonFiniteError, NoUpdateError
from tests.engines.test_train import Recorder
from tests.support import Net, Points, assert_resumes_everywhere, assert_same, config, hooks, rows, train

FUSED = dict(optimizer=dict(type="AdamW", lr=0.01, fused=True))
POISONED = dict(model=dict(type=Net, norm=True), data=dict(train=dict(type=Points, size=24, poisoned=[8])))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def first_bad_step(folder):
    ids = train(folder, data=dict(train=dict(type=Points, size=24)), hooks=[dict(type=Recorder)]).hooks[0].ids
    step = next(number for number, step_ids in enumerate(ids, 1) if 8 in step_ids)
    assert step > 1
    return step, ids[step - 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", [{}, FUSED, dict(enable_amp=True)], ids=["plain", "fused", "fp16"])
def test_a_nan_stops_the_run_and_reaches_nothing(tmp_path, changes, device):
    step, ids = first_bad_step(tmp_path / "clean")
    changes = POISONED | changes | dict(device=device)
    trainer = build_trainer(config(tmp_path / "run", **changes, hooks=hooks(every_n_steps=step - 1)))
    with pytest.raises(NonFiniteError, match=rf"at step {step},.* samples: {', '.join(map(str, ids))}\."):
        trainer.train()
    before = train(tmp_path / "before", **changes, max_iter=step - 1)
    assert_same(dict(trainer.module.named_parameters()), dict(before.module.named_parameters()))
    assert torch.load(tmp_path / "run/model/model_last.pth")["global_step"] == step - 1


class NanGradient(HookBase):
    def after_backward(self):
        if self.trainer.global_step == 2:
            next(self.trainer.module.parameters()).grad[0, 0] = float("inf")


@pytest.mark.parametrize("changes", [{}, FUSED], ids=["plain", "fused"])
def test_a_bad_gradient_under_a_good_loss(tmp_path, changes):
    with pytest.raises(NonFiniteError, match="gradient is not finite at step 3"):
        train(tmp_path, **changes, hooks=[dict(type=NanGradient)])


class Unchanged(HookBase):
    skips = 0

    def before_step(self):
        trainer = self.trainer
        self.state = {key: value.clone() for key, value in trainer.module.state_dict().items()}
        self.position = trainer.scheduler.last_epoch

    def after_step(self):
        if self.trainer.step_skipped:
            self.skips += 1
            assert_same(self.trainer, self.state)
            assert self.trainer.scheduler.last_epoch == self.position


def test_a_skipped_step_is_counted_and_changes_nothing(tmp_path):
    changes = POISONED | dict(on_nonfinite="skip", scheduler=dict(type="PolyLR"))
    trainer = train(tmp_path / "a", **changes, hooks=hooks(dict(type=Unchanged)))
    last = rows(tmp_path / "a")[-1]
    assert (trainer.global_step, trainer.hooks[-1].skips, last["train/skipped_steps"]) == (12, 2, 2)
    assert last["train/loss"] is not None and [row["train_batch/loss"] for row in rows("a")].count(None) == 2
    assert_resumes_everywhere(tmp_path, steps=[first_bad_step(tmp_path / "clean")[0]], **changes)


def test_a_step_with_no_count_is_skipped(tmp_path):
    changes = dict(data=dict(train=dict(type=Points, empty=range(12))), scheduler=dict(type="PolyLR"))
    trainer = build_trainer(config(tmp_path, **changes, hooks=hooks(dict(type=Unchanged))))
    with pytest.raises(NoUpdateError, match="None of the 6 steps updated the weights"):
        trainer.train()
    assert trainer.hooks[-1].skips == 6 and "Finished" not in (tmp_path / "train.log").read_text()


class Steep(Net):
    def forward(self, batch):
        outputs = super().forward(batch)
        return outputs | {"loss": outputs["loss"] * 30}


def test_fp16_overflow_is_no_fault(tmp_path):
    changes = dict(model=dict(type=Steep), enable_amp=True, epoch=4, scheduler=dict(type="PolyLR"), clip_grad=1)
    trainer = train(tmp_path, **changes, hooks=[dict(type=Unchanged)])
    assert 0 < trainer.hooks[0].skips < 12 and trainer.scaler.get_scale() < 2**16


class Reads(TorchFunctionMode):
    """Notes each call that would make the host wait for a device."""

    WAITING = {
        "item",
        "tolist",
        "numpy",
        "cpu",
        "nonzero",
        "__bool__",
        "__float__",
        "__int__",
        "__index__",
        "__format__",
    }

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.WAITING:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


class ReadyBatches(HookBase):
    """Counts the reads from the start of step 3 to the start of step 9, as the GPU's own check does on CUDA."""

    def before_step(self):
        trainer = self.trainer
        if trainer.global_step in (2, 8):
            starts = trainer.global_step == 2
            if trainer.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error" if starts else "default")
            if starts:
                self.reads = Reads().__enter__()
            else:
                self.reads.__exit__(None, None, None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("changes", [{}, dict(gradient_accumulation_steps=2, enable_amp=True, amp_dtype="bfloat16")])
def test_the_fused_step_never_reads_the_device(tmp_path, monkeypatch, changes, device):
    monkeypatch.setattr(sync, "_SYNC_SECONDS", 1e9)
    extra = [dict(type="ModelEMA"), dict(type="GradientNormLogger"), dict(type=ReadyBatches)]
    changes = changes | dict(device=device, model=dict(type=Net, norm=True), hooks=hooks(*extra), clip_grad=0.1)
    changes |= dict(data=dict(train=dict(type=Points, size=80)), epoch=1, scheduler=dict(type="OneCycleLR", max_lr=0.1))
    fused = train(tmp_path / "fused", **changes, **FUSED)
    assert fused.hooks[-1].reads.names == []
    if device == "cpu":
        plain = train(tmp_path / "plain", **changes, optimizer=dict(type="AdamW", lr=0.01))
        assert "item" in plain.hooks[-1].reads.names
        assert [sorted(row) for row in rows(tmp_path / "fused")] == [sorted(row) for row in rows(tmp_path / "plain")]
        assert rows(tmp_path / "fused")[0] == pytest.approx(rows(tmp_path / "plain")[0], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_cuda_is_fused_agrees_with_the_cpu_and_resumes(tmp_path, workers):
    changes = dict(optimizer=dict(type="AdamW", lr=0.01), num_worker=workers, matmul_precision="highest")
    on_gpu = assert_resumes_everywhere(tmp_path, steps=[1, 3, 4], **changes, device="auto")
    assert on_gpu.optimizer.defaults["fused"]
    assert_same(on_gpu.module.cpu().state_dict(), train(tmp_path / "cpu", **changes), tolerance=1e-4)
