import pytest

from pimm.engines.hooks import EveryN
from tests.support import assert_resumes_everywhere, hooks, rows


class Tick(EveryN):
    def every_n_impl(self, trainer, model, data_batch, output_batch, loss, iteration):
        assert model is trainer.model and loss is output_batch["loss"] and "x" in data_batch
        trainer.log({"tick": iteration})


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        (dict(every_n=2), [2, 4, 6]),
        (dict(every_n=2, step_size=2, run_at_start=True, barrier_after_run=True), [1, 4]),
        (dict(every_n=0, run_at_start=True), []),
    ],
)
def test_when_it_fires(tmp_path, arguments, steps):
    assert_resumes_everywhere(tmp_path, steps=[1, 4], hooks=hooks(dict(type=Tick, **arguments)))
    assert [row["tick"] for row in rows(tmp_path / "straight") if "tick" in row] == steps
