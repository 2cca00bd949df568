"""The engine's parts, each built without a trainer."""

import copy
import re
import signal

import pytest
import torch

from pimm.checkpoint.files import read_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.saver import BackgroundSaver
from pimm.checkpoint.store import CheckpointStore
from pimm.datasets.collate import collate_fn
from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.build.optimization import Optimization
from pimm.engines.loop.progress import TrainState
from pimm.engines.loop.sync import Decision, SavePolicy, SyncSchedule
from pimm.engines.run.checkpointer import Checkpointer, Weights
from pimm.engines.step.stepper import Stepper
from pimm.optim.schedulers import ConstantRate
from pimm.parallel import DataRanks, Parallel
from pimm.utils.events import EventStorage
from pimm.utils.watchdog import OperationWatchdog
from tests.support import ROOT, Net, Points, assert_same, config


def batch_of(indices):
    return MicroBatch(collate_fn([Points()[index] for index in indices]), list(indices), len(indices))


def optimization_of(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return Optimization(optimizer, ConstantRate(optimizer))


def test_a_stepper_makes_the_update_of_the_whole_batch():
    model, seen, cfg = Net(), [], config(None)
    twin, parallel = copy.deepcopy(model), Parallel(cfg)
    parallel.wrap(model)
    stepper = Stepper(cfg, parallel, optimization_of(model), TrainState())
    result = stepper([batch_of(range(2)), batch_of(range(2, 7))], seen.append)
    (loss := twin(batch_of(range(7)).data)["loss"]).backward()
    norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), torch.inf)
    optimization_of(twin).optimizer.step()
    assert_same(model.state_dict(), twin.state_dict(), tolerance=1e-6)
    torch.testing.assert_close((seen[0]["loss"], result.grad_norm), (loss, norm))
    assert not result.is_skipped and [int(own["loss_count"]) for own in result.micro_outputs] == [3, 10]


def test_a_schedule_decides_by_steps_clock_and_signal():
    now, received = [0.0], [0]
    schedule = SyncSchedule(lambda: received[0], lambda: 2.0, lambda: now[0])
    schedule.policy = SavePolicy(every_n_steps=3, every_n_minutes=1)
    assert [schedule.poll(step) for step in (1, 2, 3)] == [Decision(True, False, 0, 2), Decision(), Decision(save=True)]
    now[0] = 1
    assert schedule.poll(4)[:3] == (True, False, 0)
    now[0] = 60
    assert schedule.poll(5).save
    schedule.note_save()
    assert schedule.poll(7) == Decision()
    received[0] = signal.SIGTERM
    assert schedule.poll(8)[:3] == (True, True, signal.SIGTERM)


def test_a_checkpointer_restores_the_parts_that_it_saved(tmp_path):
    def parts_of(model):
        own = dict(state_dict=Weights(model), optimization=optimization_of(model), storage=EventStorage())
        return own | dict(progress=TrainState())

    old, new = parts_of(first := Net()), parts_of(second := Net())
    first(batch_of(range(3)).data)["loss"].backward()
    old["optimization"].optimizer.step()
    old["progress"].count_step(3, is_skipped=False)
    old["storage"].put_scalar("loss", 0.5)
    with OperationWatchdog() as watchdog:
        checkpointer = Checkpointer(old, DataRanks(), BackgroundSaver(CheckpointStore(tmp_path), watchdog))
        checkpointer.save({}, ["mine"])
        checkpointer.wait()
    Checkpointer(new, DataRanks()).restore(decode(read_file(tmp_path / "mine.pth")), list(new))
    assert_same(first.state_dict(), second.state_dict())
    assert_same(*(own["optimization"].optimizer.state_dict()["state"] for own in (old, new)))
    assert new["progress"] == old["progress"] and new["storage"].latest() == {"loss": 0.5}


@pytest.mark.parametrize("path", sorted((ROOT / "pimm").glob("**/hooks/*.py")), ids=lambda path: path.stem)
def test_built_in_hooks_use_only_what_the_docs_offer_to_any_hook(path):
    offered = (ROOT / "docs/hook-reference.md").read_text().partition("## What a hook can use")[2].partition("\n## ")[0]
    assert set(re.findall(r"\btrainer\.(\w+)", path.read_text())) - set(re.findall(r"`(\w+)", offered)) == set()
