"""The engine's parts, each built without a trainer."""

import copy
import re
import signal

import pytest
import torch

from pimm.datasets.collate import collate_fn
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.engines.loop.best import BestMetric
from pimm.engines.loop.comm_info import CommInfo
from pimm.engines.loop.progress import Progress
from pimm.engines.loop.sync import Decision, SavePolicy, SyncSchedule
from pimm.engines.step.stepper import Stepper, Trainable
from pimm.optim.schedulers import ConstantRate
from pimm.parallel import Parallel
from tests.support import ROOT, Net, Points, assert_same, config


def batch_of(indices):
    return MicroBatch(collate_fn([Points()[index] for index in indices]), list(indices), len(indices))


def trainable_of(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return Trainable(model, optimizer, ConstantRate(optimizer))


def test_a_stepper_makes_the_update_of_the_whole_batch():
    cfg = config(None)
    model = Net()
    twin = copy.deepcopy(model)
    parallel = Parallel(cfg)
    parallel.wrap(model)
    seen = []
    step = Step([batch_of(range(2)), batch_of(range(2, 7))])
    result = Stepper(cfg, parallel, Progress())(step, trainable_of(model), seen.append)

    loss = twin(batch_of(range(7)).data)["loss"]
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), torch.inf)
    trainable_of(twin).optimizer.step()
    assert_same(model.state_dict(), twin.state_dict(), tolerance=1e-6)
    torch.testing.assert_close((seen[0]["loss"], result.grad_norm), (loss, norm))
    assert not result.is_skipped
    assert [int(outputs["loss_count"]) for outputs in result.micro_outputs] == [3, 10]


def test_a_schedule_decides_by_steps_clock_and_signal():
    now, received = [0.0], [0]
    schedule = SyncSchedule(lambda: received[0], lambda: 2.0, lambda: now[0])
    policy = SavePolicy(every_n_steps=3, every_n_minutes=1)
    decisions = [schedule.poll(step, policy) for step in (1, 2, 3)]
    assert decisions == [Decision(True, False, 0, 2), Decision(), Decision(save=True)]
    now[0] = 1
    assert schedule.poll(4, policy)[:3] == (True, False, 0)
    now[0] = 60
    assert schedule.poll(5, policy).save
    schedule.note_save()
    assert schedule.poll(7, policy) == Decision()
    received[0] = signal.SIGTERM
    assert schedule.poll(8, policy)[:3] == (True, True, signal.SIGTERM)


def test_the_best_metric_judges_each_report_once_and_is_restored():
    best = BestMetric(CommInfo())
    verdicts = []
    for value in (3.0, 2.0, 2.0, float("nan"), 1.0):
        best.report("loss", value, None)
        assert best.has_new_report()
        verdicts.append(best.judge(step=1))
        assert not best.has_new_report()
    assert verdicts == [True, True, False, False, True]

    restored = BestMetric(CommInfo())
    restored.load_state_dict(best.state_dict())
    assert (restored.name, restored.latest, restored.higher_is_better) == ("loss", 1.0, False)
    assert not restored.has_new_report()


@pytest.mark.parametrize("path", sorted((ROOT / "pimm").glob("**/hooks/*.py")), ids=lambda path: path.stem)
def test_built_in_hooks_use_only_what_the_docs_offer_to_any_hook(path):
    offered = (ROOT / "docs/reference.md").read_text().partition("## What a hook can use")[2].partition("\n## ")[0]
    assert set(re.findall(r"\btrainer\.(\w+)", path.read_text())) - set(re.findall(r"`(\w+)", offered)) == set()
