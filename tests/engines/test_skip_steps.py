import pytest

from pimm import HookBase
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train, train_until
from tests.tasks.language.language import packed_run


class Stream:
    def __iter__(self):
        return (Points(augment=True)[index] for index in range(12))


class Seen(HookBase):
    def before_train(self):
        self.steps = {}

    def after_step(self):
        batch, step = self.trainer.comm_info["input_dict"], self.trainer.global_step
        self.steps[step] = (self.trainer.sample_ids, batch["x" if "x" in batch else "tokens"].tolist())


class Scores(HookBase):
    evaluates = True

    def after_step(self):
        self.trainer.log({"val/step": self.trainer.global_step})


POINTS = dict(type=Points, augment=True)
REPLAY = dict(cache_size=3, augment=dict(type="duplicate_batches", n=2))
FEEDS = {
    "indexed": dict(data=dict(train=POINTS), num_worker=2),
    "packed": packed_run(),
    "stream": dict(data=dict(train=dict(type=Stream))),
    "replay": dict(data=dict(train=POINTS, replay=REPLAY), epoch=1),
}


@pytest.mark.parametrize("feed", FEEDS)
def test_all_other_steps_keep_their_samples(feed):
    changes = FEEDS[feed] | dict(hooks=hooks(dict(type=Seen), dict(type=Scores)))
    whole, skipping = train("whole", **changes), train("skipping", **changes, skip_steps=[1, (3, 4)])
    assert skipping.hooks[-2].steps == {step: whole.hooks[-2].steps[step] for step in (2, 5, 6)}
    assert (skipping.global_step, skipping.progress.updates) == (6, 3)
    logged = rows("skipping")
    assert [row["val/step"] for row in logged] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in logged if "train_batch/loss" in row] == [2, 5, 6]
    assert logged[-1]["train/skipped_steps"] == 3


def test_a_step_that_fails_is_not_even_loaded():
    first = train("whole", epoch=1, hooks=hooks(dict(type=Seen))).hooks[-1].steps[2][0]
    broken, poisoned = (dict(train=dict(type=Points, **{kind: first})) for kind in ("broken", "poisoned"))
    passed_over = train("passed", epoch=1, data=broken, skip_steps=[2], scheduler=dict(type="PolyLR"))
    assert_same(
        passed_over, train("faulty", epoch=1, data=poisoned, on_nonfinite="skip", scheduler=dict(type="PolyLR"))
    )


def test_it_may_be_set_at_a_resume(caplog):
    train_until(2, "run")
    with pytest.raises(ConfigError, match="too late for step 2"):
        train("run", resume=True, skip_steps=[2, 4])
    assert_same(train("run", resume=True, skip_steps=[4, 9]), train("straight", skip_steps=[4]))
    assert "names step 9, and the run has only 6" in caplog.text


def resumes(path):
    changes = dict(skip_steps=[(3, 4)], gradient_accumulation_steps=2, batch_size=2)
    return assert_resumes_everywhere(path, steps=[2, 5], **changes).module.state_dict()


def test_ranks_and_resumes_agree(tmp_path, caplog):
    assert_same(run_ranks(2, resumes, tmp_path / "two")[0], resumes(tmp_path / "one"), tolerance=1e-6)
    assert "too late" not in caplog.text


@pytest.mark.parametrize("value", [3, [0], [(4, 2)], [(1, 2, 3)], ["7"], [1.5]])
def test_a_wrong_value_is_refused(value):
    with pytest.raises(ConfigError, match="skip_steps.*pairs"):
        train("run", skip_steps=value)
