"""Runs that the first release recorded still come out the same, and those that it stopped half way still resume.

`tests/data/golden/<name>/` holds the whole run's `weights.safetensors` and `metrics.jsonl`, and the folder `stopped`.
Never write them again. Another CPU may round differently; with PIMM_GOLDEN_EXACT=1 every bit must match.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pimm.engines.train import Trainer
from tests.engines.test_resume import Counting, Seekable
from tests.support import Net, Points, assert_same, hooks, rows, run_ranks, train, weights
from tests.tasks.language.language import packed_run

GOLDEN = Path(__file__).parent / "data" / "golden"
TOLERANCE = 0 if os.environ.get("PIMM_GOLDEN_EXACT") else 1e-4
STOPPED_AFTER = 4
PLAIN = dict(
    model=dict(type=Net, dropout=0.2),
    data=dict(train=dict(type=Points, size=26, augment=True, empty=range(4)), val=dict(type=Points, size=5)),
    batch_size=8,
    epoch=3,
    optimizer=dict(type="AdamW", lr=0.01),
    scheduler=dict(type="OneCycleLR", max_lr=0.05),
    clip_grad=0.5,
    hooks=hooks(dict(type="ModelEMA"), dict(type="ClsEvaluator", select_best=False), keep_last=1),
)
ACCUMULATED = PLAIN | dict(batch_size=4, gradient_accumulation_steps=2)
UNVALIDATED = PLAIN | dict(scheduler=None, hooks=hooks(keep_last=1))
REPLAY = dict(cache_size=4, concat_size=2, augment=dict(type="duplicate_batches", n=2))


class OwnLoader(Trainer):
    def build_train_loader(self):
        return torch.utils.data.DataLoader(Points(24, augment=True), batch_size=8, shuffle=True)


#: The number of ranks, and the changes to `tests.support.config`.
RUNS = {
    "plain": (1, PLAIN),
    "accumulated": (1, ACCUMULATED),
    "fused": (1, ACCUMULATED | dict(model=dict(type=Net, safe=True), optimizer=dict(type="AdamW", fused=True))),
    "two_ranks": (2, ACCUMULATED | dict(model=dict(type=Net, counted=False))),
    "fsdp2": (2, PLAIN | dict(parallel=dict(strategy="fsdp2"))),
    "packed": (1, packed_run() | dict(epoch=3, hooks=hooks(keep_last=1))),
    "stream": (1, UNVALIDATED | dict(data=dict(train=dict(type=Seekable, size=28)))),
    "stateless_stream": (1, UNVALIDATED | dict(data=dict(train=dict(type=Counting, size=28)))),
    "replay": (1, UNVALIDATED | dict(data=dict(train=dict(type=Points, size=12, augment=True), replay=REPLAY))),
    "own_loader": (1, UNVALIDATED | dict(data=dict(train=dict(type=Points)), train=dict(type=OwnLoader))),
}


def draws_as_recorded():
    torch.manual_seed(0)
    return torch.nn.functional.dropout(torch.ones(16), 0.5).nonzero().flatten().tolist() == [
        2,
        6,
        7,
        9,
        10,
        11,
        12,
        14,
        15,
    ]


def straight_and_resumed(folder, changes):
    return [weights(train(folder / name, **changes, resume="auto")) for name in ("straight", "stopped")]


@pytest.mark.parametrize("name", RUNS)
def test_a_recorded_run_repeats_and_resumes(tmp_path, name):
    ranks, changes = RUNS[name]
    shutil.copytree(GOLDEN / name / "stopped", tmp_path / "stopped")
    arguments = (tmp_path, changes)
    results = straight_and_resumed(*arguments) if ranks == 1 else run_ranks(ranks, straight_and_resumed, *arguments)[0]
    assert f"after step {STOPPED_AFTER}." in (tmp_path / "stopped/train.log").read_text()
    if changes["model"].get("dropout") and not draws_as_recorded():
        pytest.skip("it resumed, but this build of torch draws other dropout masks than the one that recorded it")
    expected = [pytest.approx(row, rel=TOLERANCE, abs=TOLERANCE) for row in rows(GOLDEN / name, ["wait_time"])]
    for result, run in zip(results, ("straight", "stopped"), strict=True):
        assert_same(dict(result), load_file(GOLDEN / name / "weights.safetensors"), TOLERANCE)
        assert rows(tmp_path / run, ["wait_time"]) == expected


def test_a_packed_run_keeps_the_tolerance_that_it_was_planned_with(tmp_path):
    shutil.copytree(GOLDEN / "packed/stopped", "run")
    for epochs in (3, 4):
        trainer = train("run", **RUNS["packed"][1] | dict(epoch=epochs), resume=True)
        assert trainer.feed.batching.packing.settings.tolerance == 1e-3
