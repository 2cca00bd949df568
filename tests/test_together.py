"""Two ranks, packing, replay, EMA, validation and accumulation, killed and resumed, against the straight run."""

import os
import signal

import pytest

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.utils import comm
from tests.support import assert_same, hooks, rows, run_ranks, scalars, train
from tests.tasks.language.language import LENGTHS, SMALL_MODEL, TIMED_TAGS, Tokens


class KillAt(HookBase):
    def __init__(self, step):
        self.step = step

    def after_backward(self):
        if self.trainer.global_step == self.step:
            self.trainer.wait_for_checkpoints()
            if comm.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)


def job(path, strategy, kill_at=None):
    replay = dict(cache_size=5, concat_size=2, augment=dict(type="duplicate_batches_random", n=2.5))
    data = dict(train=dict(type=Tokens, lengths=LENGTHS * 3), val=dict(type=Tokens, lengths=LENGTHS[:5]))
    data |= dict(collate="TokenCollator", packing=dict(capacity=32), replay=replay)
    listed = [
        dict(type="ModelEMA"),
        dict(type="ValLossComputation", every_n=3, batch_size=2, select_best=True),
        dict(type="SequencePackingPadding", every_n=4),
        dict(type=KillAt, step=kill_at),
    ]
    changes = dict(optimizer=dict(type="AdamW"), scheduler=dict(type="OneCycleLR", max_lr=0.01), clip_grad=1)
    changes |= dict(model=SMALL_MODEL, data=data, parallel=dict(strategy=strategy), gradient_accumulation_steps=2)
    return train(path, **changes, epoch=3, hooks=hooks(*listed, every_n_steps=2), resume="auto").global_step


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_everything_at_once(tmp_path, strategy):
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    steps = run_ranks(2, job, straight, strategy)
    for step in (3, 7):
        with pytest.raises(AssertionError, match="exit statuses.*-9"):
            run_ranks(2, job, killed, strategy, step)
    assert run_ranks(2, job, killed, strategy) == steps and steps[0] > 8
    for name, ema in [("model_last", False), ("model_last", True), ("model_best", True)]:
        assert_same(*(read_weights(run / f"model/{name}.pth", ema) for run in (killed, straight)))
    assert rows(killed, [*TIMED_TAGS, "wait_time"]) == rows(straight, [*TIMED_TAGS, "wait_time"])
    assert scalars(killed)["val_loss/ema"] == scalars(straight)["val_loss/ema"]
