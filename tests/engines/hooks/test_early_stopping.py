import pytest

from pimm import HookBase
from pimm.engines.train import build_trainer
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import assert_resumes_everywhere, config, hooks, run_ranks, train


class Scores(HookBase):
    """Reports the next of `values` every `every` steps."""

    select_best = True

    def __init__(self, values, every=1, higher_is_better=True):
        self.values, self.every, self.higher_is_better = values, every, higher_is_better

    def after_step(self):
        turn, rest = divmod(self.trainer.global_step, self.every)
        if not rest:
            self.trainer.report_metric("score", self.values[turn - 1], self.higher_is_better)

    def after_train(self):
        self.has_finished = True


class Constant(HookBase):
    """Reports as Pointcept's evaluators do: after each round, through `comm_info`, here on rank 0 alone."""

    def after_epoch(self):
        if comm.is_main_process():
            self.trainer.comm_info.update(current_metric_value=0.5, current_metric_name="mIoU")


def stopping(evaluator, **arguments):
    return dict(hooks=hooks(evaluator, dict(type="EarlyStopping", **arguments)), epoch=5)


@pytest.mark.parametrize(
    ("scores", "arguments", "last"),
    [
        (dict(values=[1, 2, 2, 3, 1, 1, 9]), dict(patience=2), 6),
        (dict(values=[3, 2, 2, 2, 1], higher_is_better=False), dict(patience=2), 4),
        (dict(values=[1, 1.1, 1.2, 9]), dict(patience=2, min_delta=0.5), 3),
        (dict(values=[1, float("nan"), 9], every=2), dict(patience=1), 4),
        (dict(values=list(range(15))), dict(patience=1), 15),
    ],
)
def test_it_stops_after_so_many_misses_and_the_run_ends_normally(tmp_path, scores, arguments, last):
    trainer = train(tmp_path / "run", **stopping(dict(type=Scores, **scores), **arguments))
    assert trainer.global_step == last and trainer.hooks[-2].has_finished


def test_it_resumes_with_its_count_of_misses(tmp_path):
    changes = stopping(dict(type=Scores, values=[1, 2, 1, 1, 1, 9, 9]), patience=3)
    assert assert_resumes_everywhere(tmp_path, **changes).global_step == 5


def last_steps(folder):
    evaluators = dict(type=Scores, values=[1] * 8, every=2), dict(type=Constant)
    return [train(folder / str(i), **stopping(one, patience=3)).global_step for i, one in enumerate(evaluators)]


def test_all_ranks_count_each_figure_once(tmp_path):
    assert run_ranks(2, last_steps, tmp_path / "two") == [last_steps(tmp_path / "one")] * 2 == [[8, 12]] * 2


@pytest.mark.parametrize(
    ("listed", "message"),
    [([], "no hook before it reports"), ([dict(type=Scores, values=[])], "must come after Scores")],
)
def test_a_wrong_list_is_refused(tmp_path, listed, message):
    with pytest.raises(ConfigError, match=message):
        build_trainer(config(tmp_path / "run", hooks=hooks(dict(type="EarlyStopping"), *listed)))
