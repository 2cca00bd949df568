"""What a GPU run depends on, tried on the CPU by making the choices that CUDA would."""

import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from pimm import HookBase
from pimm.datasets.collate import collate_fn
from pimm.datasets.loading import device
from pimm.engines.loop import sync
from pimm.optim import optimizers as optimizer
from pimm.utils import seeding
from tests.engines.test_step import FUSED, Reads
from tests.support import Net, Points, assert_same, hooks, run_ranks, train


@pytest.mark.parametrize(("name", "is_fused"), [("AdamW", True), ("Adam", True), ("SGD", False), ("Adagrad", False)])
def test_only_adam_is_fused_by_default(monkeypatch, name, is_fused):
    monkeypatch.setattr(optimizer, "_can_fuse", lambda model: True)
    assert bool(optimizer.build_optimizer(dict(type=name, lr=0.1), Net()).defaults["fused"]) == is_fused


class Watched(Net):
    """Notes at each forward how many earlier logits are still alive."""

    def __init__(self):
        super().__init__()
        self.logits, self.alive = [], []

    def forward(self, batch):
        self.alive.append(sum(reference() is not None for reference in self.logits))
        outputs = super().forward(batch)
        self.logits.append(weakref.ref(outputs["cls_logits"]))
        return outputs


class Pairs(HookBase):
    def after_step(self):
        info = self.trainer.comm_info
        assert len(info["model_output_dict"]["cls_logits"]) == len(info["input_dict"]["x"])


@pytest.mark.parametrize("accumulation", [1, 8])
def test_no_outputs_outlive_their_micro_batch(tmp_path, accumulation):
    changes = dict(model=dict(type=Watched), batch_size=1, gradient_accumulation_steps=accumulation)
    assert set(train(tmp_path, **changes, hooks=hooks(dict(type=Pairs))).module.alive) == {0}


class Cargo:
    """Its `to` takes no `non_blocking`."""

    events = []

    def __init__(self, is_moved=False):
        self.is_moved = is_moved

    def to(self, device):
        if not self.is_moved:
            self.events.append("upload")
        return self if self.is_moved else Cargo(True)


class Forgiving(Net):
    def forward(self, batch):
        Cargo.events.append("forward")
        assert type(batch) is defaultdict and batch["absent"] == [] and batch["cargo"].is_moved
        return super().forward(batch)


def odd_batches(path):
    data = dict(train=dict(type=Points), collate=lambda samples: defaultdict(list, collate_fn(samples), cargo=Cargo()))
    Cargo.events.clear()
    trainer = train(path, model=dict(type=Forgiving), data=data, gradient_accumulation_steps=3, max_iter=1)
    return Cargo.events, getattr(trainer.model, "device_ids", None)


def test_micro_batches_reach_the_model_one_at_a_time_and_as_they_are(tmp_path):
    expected = (["upload", "forward"] * 3, None)
    assert odd_batches(tmp_path / "one") == run_ranks(2, odd_batches, tmp_path / "two")[0] == expected


def test_moving_keeps_the_layout():
    images = torch.zeros(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert device.Uploader(torch.device("meta"))({"images": images})["images"].stride() == images.stride()


class ReadsUntilBackward(HookBase):
    names = ()

    def before_step(self):
        self.reads = Reads().__enter__()

    def after_backward(self):
        self.reads.__exit__(None, None, None)
        self.names = self.reads.names


def test_fused_fp16_reads_nothing_before_its_last_backward_is_over(tmp_path, monkeypatch):
    monkeypatch.setattr(sync, "_SYNC_SECONDS", 1e9)
    changes = dict(enable_amp=True, gradient_accumulation_steps=2, batch_size=2, hooks=[dict(type=ReadsUntilBackward)])
    changes |= dict(scheduler=dict(type="PolyLR"), epoch=3)
    fused = train(tmp_path / "fused", **changes, **FUSED)
    plain = train(tmp_path / "plain", **changes, optimizer=dict(type="AdamW", lr=0.01))
    assert fused.hooks[0].names == [] and "item" in plain.hooks[0].names
    assert fused.scheduler.last_epoch == plain.scheduler.last_epoch
    assert_same(fused, plain, tolerance=1e-3)


def test_any_accelerator_is_seeded_and_preserved(monkeypatch):
    generator = torch.Generator()
    names = dict(
        manual_seed=generator.manual_seed, get_rng_state=generator.get_state, set_rng_state=generator.set_state
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: SimpleNamespace(**names))
    monkeypatch.setattr(seeding, "_accelerators", [])
    seeding.track_device(torch.device("mps"))
    seeding.seed_all(5)
    with seeding.preserved_rng():
        seeding.seed_all(6)
    assert generator.initial_seed() == 5


class Dtypes(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes the operations that make float64 of what a model computed, which MPS cannot."""

    def __init__(self):
        super().__init__()
        self.widened = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if getattr(result, "dtype", None) is torch.float64 and getattr(args[0], "dtype", None) is torch.float32:
            self.widened.append(function)
        return result


def test_training_and_validating_on_one_device_needs_no_float64(tmp_path):
    data = dict(train=dict(type=Points), val=dict(type=Points))
    evaluators = [dict(type="AnswerEvaluator"), dict(type="ValLossComputation", every_n=2), dict(type="ModelEMA")]
    with Dtypes() as mode:
        train(tmp_path, data=data, gradient_accumulation_steps=2, hooks=hooks(*evaluators), clip_grad=1)
    assert mode.widened == []
