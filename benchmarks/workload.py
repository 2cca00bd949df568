"""The small model and data on which overheads are measured. It imports torch alone."""

import time

import torch
from torch import nn

BATCH = 32
RATE = 0.01


class MLP(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 10))

    def forward(self, batch):
        return {"loss": nn.functional.cross_entropy(self.layers(batch["x"]), batch["y"])}


class Tensors(torch.utils.data.Dataset):
    """Rows of two tensors in memory. `size` may exceed their length, and `delay` is slept per batch."""

    draws_random = False

    def __init__(self, size=6400, delay=0.0):
        generator = torch.Generator().manual_seed(0)
        self.x, self.y = torch.randn(6400, 32, generator=generator), torch.randint(10, (6400,), generator=generator)
        self.size, self.delay = size, delay
        if delay:
            self.collate_fn = self._slow_collate

    def _slow_collate(self, samples):
        time.sleep(self.delay)
        return torch.utils.data.default_collate(samples)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": self.x[index % 6400], "y": self.y[index % 6400]}


def ready_batches(steps, device="cpu"):
    data = Tensors()
    pairs = zip(data.x.to(device).split(BATCH), data.y.to(device).split(BATCH), strict=True)
    distinct = [{"x": x, "y": y} for x, y in pairs]
    return [distinct[step % len(distinct)] for step in range(steps)]


def settings(folder, **changes):
    """pimm's config for this workload, with the default hooks."""
    model, data = dict(type=MLP), dict(train=dict(type=Tensors))
    shared = dict(seed=0, epoch=1, batch_size=BATCH, num_worker=0, device="cpu", optimizer=dict(type="SGD", lr=RATE))
    return shared | dict(save_path=f"{folder}/run", model=model, data=data) | changes


def from_first_forward(model, run):
    """Seconds from the model's first forward until `run()` returns."""
    started = []

    def note(*_):
        handle.remove()
        started.append(time.perf_counter())

    handle = model.register_forward_pre_hook(note)
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started[0]
