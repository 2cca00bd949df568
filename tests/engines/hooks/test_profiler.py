import json

import pytest

from pimm.utils.errors import ConfigError
from tests.support import hooks, train, train_until


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_tabulates_each_pass_writes_a_trace_and_interrupts(tmp_path, device):
    trainer = train(tmp_path / "run", device=device, hooks=hooks(dict(type="RuntimeProfiler", interrupt=True)))
    log = (tmp_path / "run/train.log").read_text()
    forward, backward = log.split("Forward pass of step 3")[1].split("Backward pass of step 3")
    assert "aten::linear" in forward and "AddmmBackward" not in forward
    assert "AddmmBackward" in backward and "aten::linear" not in backward
    assert json.loads((tmp_path / "run/profile_trace.json").read_text())["traceEvents"]
    assert trainer.global_step == 3


@pytest.mark.parametrize("step", [1, 3])
def test_a_resumed_run_profiles_the_same_step_once(tmp_path, step):
    listed = hooks(dict(type="RuntimeProfiler", backward=False))
    train_until(step, tmp_path / "run", hooks=listed)
    train(tmp_path / "run", hooks=listed, resume=True)
    log = (tmp_path / "run/train.log").read_text()
    assert log.count(" pass of step") == log.count("Forward pass of step 3") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(dict(warm_up=6), "none of the run's 6 steps"), (dict(sort_by="cpu_time"), "cpu_time_total")],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path / "run", hooks=[dict(type="RuntimeProfiler", **arguments)])
