"""A setting takes effect, or stops the run."""

import shutil
from pathlib import Path

import pytest

from pimm.cli import main
from pimm.config import load_config
from pimm.utils.errors import ConfigError
from tests.support import CONFIG

BASE = """
lr = 0.1
width = 8
hidden = 2 * width
model = dict(type="Net", width=hidden)
optimizer = dict(type="SGD", lr=lr)
data = dict(train=dict(type="Points"))
"""


def loaded(text, *options):
    Path("base.py").write_text(BASE)
    Path("child.py").write_text(f"_base_ = 'base.py'\n{text}")
    return load_config("child.py", options)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("epochs = 3", "epoch"),
        ("clip_gard = 1.0", "clip_grad"),
        ("learning_rate = 0.5", "optimizer.lr"),
        ("amp = True", "enable_amp"),
        ("enable_amp = bf16 = True", "amp_dtype"),
        ("data = dict(valid=dict(type='Points'))", "data.val"),
    ],
)
def test_a_near_miss_that_nothing_reads_is_refused_with_the_right_name(line, meant):
    with pytest.raises(ConfigError, match=f"nothing reads. Did you mean '{meant}'"):
        loaded(line)


def test_helper_variables_stay_free():
    assert loaded("epochs = 3\nepoch = 2 * epochs\nbanana = 1").epoch == 6


@pytest.mark.parametrize(
    ("text", "option", "words"),
    [
        ("", "amp_dtype=bfloat16", "Set enable_amp=True too"),
        ("max_iter = 5", "epoch=3", "max_iter=5 sets the length"),
        ("unused = 1", "unused=2", "nothing reads 'unused'"),
        ("scheduler = dict(type='OneCycleLR', max_lr=0.1)", "optimizer.lr=0.5", "Set scheduler.max_lr"),
    ],
)
def test_an_option_that_would_change_nothing_is_refused(text, option, words):
    with pytest.raises(ConfigError, match=words):
        loaded(text, option)


def test_a_child_s_variable_reaches_what_its_base_computes_as_an_option_does():
    in_child = loaded("lr = 0.5\nwidth = 3")
    by_option = loaded("", "lr=0.5", "width=3")
    for cfg in (in_child, by_option):
        assert (cfg.optimizer.lr, cfg.model.width) == (0.5, 6)


def test_a_child_may_compute_its_variable_from_the_base_s():
    assert loaded("lr = _base_.lr / 2").optimizer.lr == 0.05


def test_a_stored_config_refuses_an_option_that_it_cannot_follow_and_a_copy_of_it_loads(capsys):
    Path("c.py").write_text(CONFIG + "lr = 0.2\noptimizer = dict(type='SGD', lr=lr)")
    assert main(["train", "c.py", "--options", "save_path=run"]) == 0
    assert main(["train", "run/config.py", "--options", "save_path=again", "lr=0.5"]) == 2
    assert "optimizer.lr" in capsys.readouterr().err

    shutil.copy("run/config.py", "copy.py")
    assert load_config("copy.py").optimizer.lr == 0.2
    Path("copy.py").write_text(Path("copy.py").read_text().replace("lr = 0.2", "lr = 0.5"))
    with pytest.raises(ConfigError, match="Did you mean 'optimizer.lr'"):
        load_config("copy.py")


def test_check_lists_all_mistakes_at_once(capsys):
    mistakes = "epochs = 3\nhooks = [dict(type='IterationTimr')]\noptimizer = dict(type='SGD', lrr=1)"
    Path("c.py").write_text(CONFIG + mistakes)
    assert main(["check", "c.py", "--options", "batch_size=0"]) == 2
    message = capsys.readouterr().err
    assert [word for word in ("epochs", "IterationTimr", "lrr", "batch_size=0") if word not in message] == []
