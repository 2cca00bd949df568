"""The promises on a real GPU, where streams race, the allocator fails, and the generator is CUDA's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from tests.support import CONFIG, ROOT, Net, Points, assert_resumes_everywhere, assert_same, hooks, rows, train, weights

pytestmark = pytest.mark.gpu

ADAMW = dict(type="AdamW", lr=0.01)
PRECISIONS = {
    "float32": {},
    "bfloat16": dict(enable_amp=True, amp_dtype="bfloat16"),
    "float16": dict(enable_amp=True, amp_dtype="float16"),
}


def on_host(trainer):
    return {key: value.cpu() for key, value in weights(trainer).items()}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_resume_is_exact_with_dropout_and_workers(precision, tmp_path):
    assert_resumes_everywhere(
        tmp_path,
        steps=[2, 4],
        device="cuda",
        deterministic=True,
        epoch=5,
        num_worker=2,
        model=dict(type=Net, dropout=0.3, norm=True),
        data=dict(train=dict(type=Points, augment=True)),
        optimizer=ADAMW,
        **PRECISIONS[precision],
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(batch_size=1, gradient_accumulation_steps=4),
        dict(checkpoint_activations=True),
        dict(num_worker=2),
        dict(compile=True),
    ],
    ids=lambda changes: "-".join(changes) or "plain",
)
def test_the_gpu_gives_the_cpu_s_weights(changes):
    trainer = train("device", device="cuda", optimizer=ADAMW, **changes)
    assert_same(on_host(trainer), train("host", optimizer=ADAMW), tolerance=1e-4)


class ForbidWaits(HookBase):
    """From the third step on, torch raises wherever the host waits for the device within a step."""

    def before_step(self):
        if self.trainer.global_step >= 2:
            torch.cuda.set_sync_debug_mode("error")

    def after_backward(self):
        self.checked = torch.cuda.get_sync_debug_mode()

    def after_step(self):
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_never_waits():
    settings = dict(device="cuda", optimizer=ADAMW, clip_grad=1.0, batch_size=2, gradient_accumulation_steps=2)
    try:
        trainer = train("run", hooks=[dict(type=ForbidWaits), *hooks()], **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert next(hook.checked for hook in trainer.hooks if isinstance(hook, ForbidWaits))


class Wide(nn.Module):
    """Needs about 0.4 GiB for each sample, of which some only in the backward pass."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, batch):
        outputs = self.net(batch)
        spread = outputs["cls_logits"].mean(1, keepdim=True) + torch.linspace(0, 1, 2**24, device=batch["x"].device)
        penalties = spread.tanh().sin().square().mean(1)
        counts = batch["mask"].sum(1)
        return outputs | {"loss": outputs["loss"] + (penalties * counts).sum() / counts.sum()}


def test_a_step_that_the_allocator_refuses_is_split():
    settings = dict(device="cuda", model=dict(type=Wide), optimizer=ADAMW)
    torch.cuda.reset_peak_memory_stats()
    undisturbed = on_host(train("undisturbed", **settings))
    limit = 0.8 * torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        trainer = train("run", **settings)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert rows("run")[-1]["train/split_steps"] == 6
    assert_same(on_host(trainer), undisturbed, tolerance=1e-4)


class Slow(Net):
    """Keeps the device far behind the host, so that a copy on the wrong stream would read stale memory."""

    def forward(self, batch):
        torch.cuda._sleep(100_000_000)
        return super().forward(batch)


def test_uploads_and_checkpoints_keep_their_order_while_the_host_runs_ahead():
    settings = dict(optimizer=ADAMW, num_worker=2, hooks=hooks(every_n_steps=1, keep_last=6))
    train("device", device="cuda", model=dict(type=Slow), **settings)
    train("host", **settings)
    for step in range(1, 6):
        saved = [read_weights(Path(run, f"model/step_{step}.pth")) for run in ("device", "host")]
        assert_same(*saved, tolerance=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_torchrun_on_all_gpus_gives_the_cpu_s_weights(strategy):
    ranks = 2 if torch.cuda.device_count() > 1 else 1
    Path("config.py").write_text(CONFIG)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["save_path=device", "seed=1", "device=cuda", f"parallel.strategy={strategy}"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", "pimm", "train", "config.py", "--options", *options]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=180)
    assert_same(read_weights(Path("device/model/model_last.pth")), train("host"), tolerance=1e-4)
