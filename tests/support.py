"""Small models and datasets, and the ways to run, stop and compare whole runs."""

import gc
import json
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pimm import HookBase
from pimm.config import make_config
from pimm.engines.loop.signals import Stopped
from pimm.engines.train import build_trainer
from pimm.utils import comm

ROOT = Path(__file__).resolve().parents[1]
# What the ranks' server imports. It passes over those that are not installed.
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "pimm.engines.train",
    "peft",
    "diffusers.pipelines.pipeline_utils",
]
# The file that equals `config(None)`, without its seed.
CONFIG = """
from tests.support import Net, Points

epoch, batch_size, num_worker, device = 2, 4, 0, "cpu"
model = dict(type=Net)
data = dict(train=dict(type=Points))
optimizer = dict(type="SGD", lr=0.1, momentum=0.9)
"""


class Points(torch.utils.data.Dataset):
    """Regression samples with `count` valid targets each, from 1 to 3, or none for the indices in `empty`."""

    def __init__(self, size=12, augment=False, empty=(), poisoned=(), broken=()):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.augment, self.empty, self.poisoned, self.broken = augment, empty, poisoned, broken

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError(f"unreadable file {index}")
        x = self.x[index].clone()
        if self.augment:
            x += 0.1 * (torch.randn(4) + random.random() + np.random.rand())
        mask = torch.arange(3) < (0 if index in self.empty else 1 + index % 3)
        y = self.x[index, :3].sin() * (float("nan") if index in self.poisoned else 1)
        return {"x": x, "y": y, "mask": mask, "index": index, "category": index % 3}


class Net(nn.Module):
    """With `counted`, its loss is a mean over the valid targets, and NaN where there are none unless it is `safe`."""

    def __init__(self, dropout=0.0, norm=False, counted=True, safe=False):
        super().__init__()
        first = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Identity(), nn.Tanh())
        self.blocks = nn.ModuleList([first, nn.Sequential(nn.Dropout(dropout), nn.Linear(6, 3))])
        self.counted, self.safe = counted, safe

    def forward(self, batch):
        prediction = self.blocks[1](self.blocks[0](batch["x"])).float()
        error = prediction - batch["y"]
        if not self.counted:
            return {"loss": error.square().mean(), "cls_logits": prediction}
        count = batch["mask"].sum()
        return {
            "loss": (error.square() * batch["mask"]).sum() / count.clamp(min=int(self.safe)),
            "loss_count": count,
            "mae": (error.abs() * batch["mask"]).sum() / count,
            "cls_logits": prediction,
        }


class StopAt(HookBase):
    """Sends this process a real SIGTERM during the step `step`."""

    def __init__(self, step=None, rank=0):
        self.step, self.rank = step, rank

    def after_step(self):
        if self.trainer.global_step == self.step and comm.get_rank() == self.rank:
            os.kill(os.getpid(), signal.SIGTERM)


class Meet(HookBase):
    """Makes several ranks notice a signal at once, so that they can be stopped at every step."""

    def after_step(self):
        self.trainer.sync.sync_next_step()


def hooks(*extra, **saver):
    """The default hooks, and then `extra`."""
    return [dict(type="IterationTimer"), dict(type="InformationWriter"), dict(type="CheckpointSaver", **saver), *extra]


def config(save_path, **changes):
    """A run of two epochs of three steps. `changes` replace top-level keys."""
    return make_config(
        dict(
            save_path=save_path and str(save_path),
            seed=1,
            epoch=2,
            batch_size=4,
            num_worker=0,
            device="cpu",
            model=dict(type=Net),
            data=dict(train=dict(type=Points)),
            optimizer=dict(type="SGD", lr=0.1, momentum=0.9),
        )
        | changes
    )


def train(save_path, **changes):
    """Train `config(save_path, **changes)` to its end, or to a signal, and return the trainer."""
    trainer = build_trainer(config(save_path, **changes))
    try:
        trainer.train()
    except Stopped:
        trainer.was_stopped = True
    return trainer


def train_until(step, save_path, **changes):
    """Like `train`, stopped by a signal after `step`."""
    listed = list(changes.get("hooks", hooks()))
    trainer = train(save_path, **changes | dict(hooks=[*listed, dict(type=StopAt, step=step), dict(type=Meet)]))
    assert trainer.was_stopped and trainer.global_step == step
    return trainer


def weights(trainer):
    """The whole state dict. Under FSDP2 all ranks must call."""
    state = trainer.module.state_dict()
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()}


def assert_same(first, second, tolerance=0.0):
    """Two trainers, or two state dicts, have the same weights: bit for bit unless given a tolerance."""
    first, second = (one if isinstance(one, dict) else weights(one) for one in (first, second))
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


def rows(save_path, without=()):
    """The rows of `metrics.jsonl`, read strictly, less the tags that contain a word of `without`."""

    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    lines = (Path(save_path) / "metrics.jsonl").read_text().splitlines()
    parsed = [json.loads(line, parse_constant=refuse) for line in lines]
    return [{tag: value for tag, value in row.items() if not any(word in tag for word in without)} for row in parsed]


def scalars(save_path):
    """What TensorBoard's own reader finds: {tag: [(step, value), ...]}."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(save_path), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_resumes_everywhere(folder, steps=None, without=(), resumed=None, **changes):
    """Stop after every step (or each of `steps`), resume, and compare weights and logs with the straight run's.

    `without` names tags that hold timings, and `resumed` holds changes for the second job. Works on several ranks too.
    """
    folder = Path(folder)
    straight = train(folder / "straight", **changes)
    for step in steps or range(1, straight.global_step + 1):
        path = folder / f"stopped-{step}"
        train_until(step, path, **changes)
        finished = train(path, **changes | dict(resume=True) | (resumed or {}))
        assert finished.global_step == straight.global_step, f"stopped at step {step}"
        assert_same(finished, straight)
        assert rows(path, without) == rows(folder / "straight", without), f"stopped at step {step}"
    return straight


def _rank_main(rank, size, folder, cwd, environment, payload):
    gc.freeze()  # A collection would copy every page of the server that holds an object.
    os.chdir(cwd)
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, as in a rank that a launcher started.
    try:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        function, args = pickle.loads(payload)
        torch.save(function(*args), f"{folder}/{rank}.pt")
        comm.synchronize()
    except BaseException:
        Path(f"{folder}/{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def run_ranks(size, function, *args, timeout=240):
    """Call a module-level `function(*args)` in `size` real processes joined over gloo. Returns their results.

    They fork from a server that has imported the libraries once, so a launch costs a fraction of a second.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, folder, os.getcwd(), dict(os.environ), pickle.dumps((function, args)))
        ranks = [context.Process(target=_rank_main, args=(rank, *shared)) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not any(p.exitcode for p in ranks) and any(p.is_alive() for p in ranks):
            time.sleep(0.02)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        errors = [f"rank {path.stem}:\n{path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert codes == [0] * size, "\n".join([f"exit statuses (None is a hang): {codes}", *errors])
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(size)]
