"""Beside its gradients, a step makes one asynchronous all-reduce, and no blocking one."""

from unittest import mock

import torch.distributed as dist

from pimm import HookBase
from tests.support import Points, hooks, run_ranks, train

STEPS = 12


class Tally(HookBase):
    """Keeps, for each step, whether each all-reduce between its `before_step` and its `after_step` was asynchronous."""

    calls = []

    def before_train(self):
        self.by_step = []

    def before_step(self):
        self.calls.clear()

    def after_step(self):
        self.by_step.append(list(self.calls))


def exchanges(strategy, accumulation):
    all_reduce = dist.all_reduce

    def counted(*args, async_op=False, **kwargs):
        Tally.calls.append(async_op)
        return all_reduce(*args, async_op=async_op, **kwargs)

    settings = dict(data=dict(train=dict(type=Points, size=4 * accumulation * STEPS)), epoch=1)
    settings |= dict(parallel=dict(strategy=strategy), gradient_accumulation_steps=accumulation)
    with mock.patch.object(dist, "all_reduce", counted):
        return train(f"{strategy}-{accumulation}", hooks=hooks(dict(type=Tally)), **settings).hooks[-1].by_step


def all_exchanges():
    return [exchanges(strategy, accumulation) for strategy in ("ddp", "fsdp2") for accumulation in (1, 2)]


def test_after_the_first_step_there_is_one():
    for by_step in run_ranks(2, all_exchanges)[0]:
        assert by_step[1:] == [[True]] * (STEPS - 1)
