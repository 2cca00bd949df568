"""The shortcuts step aside for whatever would notice them."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from pimm.engines import shortcuts


class Subclassed(torch.optim.SGD):
    def step(self, closure=None):
        self.calls.append("seen")
        return super().step()


def replace_step(optimizer):
    original = optimizer.step
    optimizer.step = lambda: [optimizer.calls.append("seen"), original()]


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    ("kind", "observe"),
    [
        (torch.optim.SGD, lambda own: own.register_step_pre_hook(lambda *_: own.calls.append("seen"))),
        (torch.optim.SGD, lambda own: register_optimizer_step_post_hook(lambda *_: own.calls.append("seen"))),
        (torch.optim.SGD, replace_step),
        (Subclassed, lambda own: None),
    ],
)
def test_observers_of_the_optimizer_are_called(kind, observe, scheduled):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = kind([weight], lr=0.5)
    optimizer.calls = []
    if scheduled:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    handle = observe(optimizer)
    shortcuts.backward(weight * 2)
    shortcuts.step(optimizer)
    if handle:
        handle.remove()
    assert (optimizer.calls, weight.item()) == (["seen"], 0)


def test_a_profiler_sees_the_step_and_a_constant_loss_gets_torch_s_error():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    with torch.profiler.profile() as profile:
        shortcuts.step(optimizer)
    assert "Optimizer.step#SGD.step" in [event.key for event in profile.key_averages()]
    with pytest.raises(RuntimeError, match="does not require grad"):
        shortcuts.backward(torch.ones(()))
