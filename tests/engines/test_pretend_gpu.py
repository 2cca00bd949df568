"""The trainer on the pretend GPU: the same weights as on the CPU, and few waits."""

import pytest

from pimm import HookBase
from tests.pretend_gpu import on_pretend_gpu
from tests.support import assert_same, hooks, train, weights

FUSED = dict(type="AdamW", lr=0.01, fused=True)


class CountWaits(HookBase):
    """Keeps the places at which the host waited between `before_step` and `after_step` of the last step."""

    def before_step(self):
        from tests.pretend_gpu import cuda

        self.earlier = cuda.waits.copy()

    def after_step(self):
        from tests.pretend_gpu import cuda

        self.in_step = dict(cuda.waits - self.earlier)


def train_on_device(strategy, accumulation):
    settings = dict(device="cuda", optimizer=FUSED, parallel=dict(strategy=strategy))
    settings |= dict(batch_size=4 // accumulation, gradient_accumulation_steps=accumulation)
    trainer = train("device", hooks=hooks(dict(type=CountWaits)), **settings)
    return {key: value.cpu() for key, value in weights(trainer).items()}, trainer.hooks[-1].in_step


def test_a_step_on_one_device_never_waits():
    trained, waits = on_pretend_gpu(train_on_device, "ddp", 2)
    assert_same(trained, train("host", optimizer=FUSED), tolerance=1e-5)
    assert waits == {}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_devices_give_the_weights_of_one_host(strategy):
    (trained, _), _ = on_pretend_gpu(train_on_device, strategy, 1, ranks=2)
    assert_same(trained, train("host", optimizer=FUSED), tolerance=1e-5)
