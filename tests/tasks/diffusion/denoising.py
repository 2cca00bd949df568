"""A tiny denoising run, for the tests of the validation, EMA and drawing hooks."""

import torch

from pimm import HookBase


class Pictures(torch.utils.data.Dataset):
    """uint8 images or clips of three classes. Sample i is the same whatever the `size`."""

    def __init__(self, size=12, shape=(1, 4, 4), seed=0):
        self.size, self.shape, self.seed = size, shape, seed

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(1000 * self.seed + index)
        pixels = torch.randint(256, self.shape, generator=generator, dtype=torch.uint8)
        return {"video" if len(self.shape) == 4 else "image": pixels, "category": index % 3}


class Call(HookBase):
    """Keeps what `function(trainer)` returns after each step in `results`."""

    def __init__(self, function):
        self.function, self.results = function, []

    def after_step(self):
        self.results.append(self.function(self.trainer))


def denoising(shape=(1, 4, 4), val=5, **changes):
    """The changes to `tests.support.config` for two steps of a denoiser with dropout."""
    backbone = dict(type="SmallDiffusionUNet", in_channels=shape[0], channels=(8,), num_classes=3, dropout=0.2)
    model = dict(type="PreconditionedDenoiser", backbone=backbone, condition=dict(label="category"), num_classes=3)
    data = dict(train=dict(type=Pictures, size=8, shape=shape), val=dict(type=Pictures, size=val, shape=shape, seed=1))
    return dict(model=model, data=data, epoch=1, optimizer=dict(type="AdamW", lr=0.01)) | changes
