"""An optimizer's state comes back exactly as it was saved, and no setting is overruled in silence."""

from pathlib import Path

import pytest
import torch
from torch import nn

from pimm import HookBase
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import Net, Points, assert_resumes_everywhere, config, hooks, train, train_until


class Images(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(dtype, memory_format=torch.channels_last)

    def forward(self, batch):
        images = torch.stack([batch["x"], batch["x"].cos()], 1).reshape(-1, 2, 2, 2).to(self.conv.weight.dtype)
        return {"loss": (self.conv(images).flatten(1) - batch["y"]).square().mean()}


class Odd(torch.optim.Optimizer):
    """Keeps what torch would cast or garble."""

    def __init__(self, params):
        super().__init__(params, dict(lr=0.1))

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(
                    master=parameter.double(), signs=[torch.zeros_like(parameter, dtype=torch.int8)], kind="up"
                )
            state["signs"][0] += parameter.grad.sign().to(torch.int8)
            state["master"] -= 0.001 * len(state["kind"]) * (parameter.grad + state["signs"][0])
            parameter.copy_(state["master"])


def described(state):
    if isinstance(state, torch.Tensor):
        return state.dtype, state.stride(), state.tolist()
    if isinstance(state, dict):
        return {key: described(value) for key, value in state.items()}
    return [described(value) for value in state] if isinstance(state, list) else state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [dict(type=Odd), dict(type="AdamW", fused=True), dict(type="NAdam")])
def test_values_dtypes_and_layouts_come_back(tmp_path, optimizer, dtype):
    changes = dict(model=dict(type=Images, dtype=dtype), optimizer=optimizer)
    stopped, resumed = train_until(2, "run", **changes), train("run", **changes, resume=True, test_only=True)
    assert described(resumed.optimizer.state_dict()["state"]) == described(stopped.optimizer.state_dict()["state"])
    assert_resumes_everywhere(tmp_path, steps=[2], **changes)


class Replace(HookBase):
    def before_train(self):
        self.trainer.optimizer = torch.optim.Adam(self.trainer.module.parameters(), 0.01, fused=True)
        self.trainer.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.trainer.optimizer, 0.5)


def test_a_hook_may_replace_the_optimizer_and_the_scheduler(tmp_path):
    trainer = assert_resumes_everywhere(tmp_path, steps=[2, 3], hooks=hooks(dict(type=Replace)))
    assert trainer.scheduler.last_epoch == 6 == next(iter(trainer.optimizer.state.values()))["step"]


class WithLoss(Net):
    def __init__(self, ignore_index):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(ignore_index=ignore_index)


class Lightning(HookBase):
    def on_training_step_end(self):
        pass


CYCLE = dict(type="OneCycleLR", max_lr=0.1)
ADAM = dict(type="AdamW", lr=0.1, betas=(0.9, 0.99))
LABELLED = dict(data=dict(train=dict(type=Points), ignore_index=255))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(optimizer=ADAM, scheduler=CYCLE), "cycles the momentum"),
        (dict(optimizer=dict(type="Adam", lr=0.5), scheduler=CYCLE), "not at optimizer.lr=0.5"),
        (dict(optimizer=ADAM, hooks=hooks(dict(type="WeightDecayScheduler"))), "in place of the optimizer's"),
    ],
)
def test_what_a_schedule_takes_over_is_said(changes, words):
    train("run", **changes)
    assert words in Path("run/train.log").read_text()


def test_a_momentum_that_was_chosen_on_purpose_is_not_cycled():
    trainer = train("run", optimizer=ADAM | dict(betas=(0.5, 0.99)), scheduler=CYCLE)
    assert trainer.optimizer.param_groups[0]["betas"] == (0.5, 0.99)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (LABELLED | dict(model=dict(type=WithLoss, ignore_index=-1)), "ignore_index=-1, and data.ignore_index is 255"),
        (dict(parallel=dict(wrap=["Linear"])), "parallel.wrap has no effect"),
        (dict(hooks=hooks(dict(type=Lightning))), "so it never runs. Did you mean 'after_step'?"),
    ],
)
def test_what_would_be_overruled_or_never_called_is_refused(changes, words):
    with pytest.raises(ConfigError, match=words):
        build_trainer(config("run", **changes))
