"""A step that runs out of memory is split, and ends with an undisturbed run's weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pimm.checkpoint.weights import read_weights
from tests.support import (
    CONFIG,
    ROOT,
    Net,
    Points,
    assert_resumes_everywhere,
    assert_same,
    hooks,
    rows,
    run_ranks,
    train,
    weights,
)


def run_out(_=None):
    raise torch.OutOfMemoryError("CUDA out of memory")


class Hungry(Net):
    """Runs out of memory in any batch that holds the sample `heavy` and more than `room` samples."""

    def __init__(self, heavy=5, room=1, in_backward=False):
        super().__init__()
        self.heavy = heavy
        self.room = room
        self.in_backward = in_backward

    def forward(self, batch):
        if self.heavy not in batch["index"] or len(batch["index"]) <= self.room:
            return super().forward(batch)
        if not self.in_backward or not self.training:
            run_out()

        def fail_once_the_last_block_has_its_gradient(module, inputs, output):
            output.register_hook(run_out)

        with self.blocks[0].register_forward_hook(fail_once_the_last_block_has_its_gradient):
            return super().forward(batch)


@pytest.mark.parametrize("in_backward", [False, True])
def test_one_rank_splits_the_step_and_counts_it(in_backward):
    trainer = train("run", model=dict(type=Hungry, in_backward=in_backward))
    assert_same(trainer, train("undisturbed"), tolerance=1e-6)
    assert rows("run")[-1]["train/split_steps"] == 2
    losses = [[row["train_batch/loss"] for row in rows(run)] for run in ("run", "undisturbed")]
    assert losses[0] == pytest.approx(losses[1])


def test_a_resume_repeats_the_splits(tmp_path):
    assert_resumes_everywhere(tmp_path, model=dict(type=Hungry, in_backward=True))


def on_rank():
    return [weights(train(f"run-{late}", model=dict(type=Hungry, in_backward=late))) for late in (False, True)]


def test_two_ranks_go_on_together():
    undisturbed = train("undisturbed")
    for in_forward, in_backward in run_ranks(2, on_rank):
        assert_same(in_forward, undisturbed, tolerance=1e-6)
        assert_same(in_backward, undisturbed, tolerance=1e-6)


def test_sharded_ranks_start_again_by_themselves():
    changes = """
from tests.engines.test_out_of_memory import Hungry

seed, epoch = 1, 1
model = dict(type=Hungry, in_backward=True)
parallel = dict(strategy="fsdp2")
"""
    Path("c.py").write_text(CONFIG + changes)
    command = [sys.executable, "-m", "pimm", "train", "c.py", "--num-gpus", "2", "--options", "save_path=run"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
    assert json.loads(Path("run/run.json").read_text())["counted"] == {"train/split_steps": 1}
    assert_same(dict(read_weights("run")), train("undisturbed", epoch=1), tolerance=1e-6)


def test_validation_is_split_too():
    data = dict(train=dict(type=Points, size=4), val=dict(type=Points, size=9))
    settings = dict(data=data, batch_size_val=4, hooks=hooks(dict(type="ClsEvaluator")))
    train("run", model=dict(type=Hungry), **settings)
    train("undisturbed", **settings)
    assert rows("run")[-1] == pytest.approx(rows("undisturbed")[-1])


def test_a_sample_that_does_not_fit_alone_is_named_with_the_remedies():
    with pytest.raises(torch.OutOfMemoryError, match="has 5.*skip_steps.*checkpoint_activations"):
        train("run", model=dict(type=Hungry, room=0))


def test_it_may_be_an_error():
    with pytest.raises(torch.OutOfMemoryError, match="ran out of memory"):
        train("run", model=dict(type=Hungry), on_out_of_memory="error")
