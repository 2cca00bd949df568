"""Loading, inheritance and overrides."""

import sys
from pathlib import Path

import mmengine
import pytest

from pimm.config import load_config
from pimm.config.config import plain
from pimm.config.options import parse_options
from pimm.config.runtime import defaults
from pimm.utils.errors import ConfigError

BASE = """
epoch = 10
width = 8
warmup = epoch // 5
model = dict(type="Net", width=width, layers=[1, (2, 3)], head=dict(type="Head", classes=3))
optimizer = dict(type="SGD", lr=0.1)
data = dict(train=dict(type="Points", keys=("a",), loop=epoch))
hooks = [dict(type="A", n=1), dict(type="B", n=1), dict(type="A", n=2, name="second")]
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("None", None),
        ("1e-4", 1e-4),
        ("-1", -1),
        ("TRUE", True),
        ("false", False),
        ("[1,[2.5,a],(3,)]", [1, [2.5, "a"], (3,)]),
        ("[]", []),
        ("a,b", ["a", "b"]),
        ("'1'", "1"),
        ('"a, b"', "a, b"),
        ("['a,b', \"c]\"]", ["a,b", "c]"]),
        ("lr=0.1 and more", "lr=0.1 and more"),
        ("it's", "it's"),
        ("", ""),
        ("dict(type=SGD, lr=1)", {"type": "SGD", "lr": 1}),
        ("{'a': [1]}", {"a": [1]}),
    ],
)
def test_values(text, value):
    assert repr(parse_options([f"key={text}"])["key"]) == repr(value)


def test_names_and_paths_stay_as_typed():
    assert parse_options(["save_path=007", "wandb_run_name=a,b"]) == {"save_path": "007", "wandb_run_name": "a,b"}


def test_inheritance_agrees_with_mmengine():
    write("base/base.py", BASE)
    write("base/more.py", "extra = dict(a=1, b=dict(c=2))")
    child = write(
        "child.py",
        '_base_ = ["base/base.py", "base/more.py"]\nmodel = dict(width=4, head=dict(_delete_=True, type="Other"))\n'
        "extra = dict(b=dict(d={{_base_.width}}))\nhooks = []\n_base_.optimizer.lr = 0.5\nn = _base_.data.train.loop",
    )
    assert plain(load_config(child)) == defaults() | mmengine.Config.fromfile(child).to_dict()


@pytest.mark.parametrize("value", [None, "7"])
def test_an_environment_variable_reads_as_in_mmengine(monkeypatch, value):
    if value is not None:
        monkeypatch.setenv("WIDTH", value)
    file = write("c.py", BASE + "\nnumber = {{'$WIDTH:10'}}\nfolder = '{{$WIDTH:10}}/data'")
    ours, theirs = load_config(file), mmengine.Config.fromfile(file)
    assert (ours.number, ours.folder) == (theirs.number, theirs.folder) == (int(value or 10), f"{value or 10}/data")


def test_an_override_equals_an_edit():
    write("base.py", BASE)
    write("edited_base.py", BASE.replace("epoch = 10", "epoch = 20"))
    body = "import math\n_base_ = '{}'\nsteps = [math.floor(_base_.epoch / n) for n in (1, 2)]\ndef f(): pass\n"
    overridden = load_config(write("a.py", body.format("base.py")), ["epoch=20"])
    assert plain(overridden) == plain(load_config(write("b.py", body.format("edited_base.py"))))
    assert (overridden.warmup, overridden.steps, overridden._cli_options) == (4, [20, 10], {"epoch"})
    assert "math" not in overridden and "f" not in overridden


def test_dotted_overrides():
    options = ["model.layers.1.0=7", "hooks.A.n=5", "hooks.second.m=6", "hooks.-2.n=0", "optimizer.weight_decay=0.5"]
    cfg = load_config(write("c.py", BASE), [*options, "+new.deep=1", "data.max_bad_samples=3", "enable_wandb=true"])
    assert cfg.model.layers == [1, (7, 3)] and cfg.optimizer.weight_decay == 0.5 and cfg.new.deep == 1 and cfg.use_wandb
    assert [(hook.n, hook.get("m")) for hook in cfg.hooks] == [(5, None), (0, None), (5, 6)]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("epochs=3", "no key 'epochs'. Did you mean 'epoch'"),
        ("data.trian.loop=1", "Did you mean 'train'"),
        ("hooks.C.n=1", "no entry of type 'C'"),
        ("hooks.9.n=1", "has 3 entries"),
        ("width.x=1", "width is 8"),
        ("batch_size=0", "batch_size=0 must be an integer of at least 1"),
        ("eval_epoch=3", "must divide epoch=10"),
        ("resume=True", "needs save_path"),
        ("amp_dtype=half", "'float16', 'bfloat16' or 'auto'"),
        ("parallel.strategy=fsdp", "'ddp' or 'fsdp2'"),
        ("epoch", "KEY=VALUE"),
    ],
)
def test_wrong_overrides(option, words):
    with pytest.raises(ConfigError, match=words):
        load_config(write("c.py", BASE), [option])


def test_a_rate_that_the_scheduler_would_ignore():
    write("c.py", BASE + "scheduler = dict(type='OneCycleLR', max_lr=0.1)")
    with pytest.raises(ConfigError, match="scheduler.max_lr"):
        load_config("c.py", ["optimizer.lr=1"])
    assert load_config("c.py", ["optimizer.lr=1", "scheduler.max_lr=1"]).scheduler.max_lr == 1


def test_an_untidy_file_reads_like_a_clean_one():
    Path("été x").mkdir()
    Path("été x/C.PY").write_bytes(b"\xef\xbb\xbf\r\n" + BASE.replace("\n", "\r\n\r\n").encode())
    assert plain(load_config("été x/C.PY")) == plain(load_config(write("c.py", BASE)))


def test_modules_beside_the_config_and_shipped_bases():
    write("project/beside_config.py", "VALUE = 3")
    text = "_base_ = 'pimm::digits/point_cls.py'\ncustom_imports = dict(imports=['beside_config'])"
    cfg = load_config(write("project/c.py", text), {"lr": 0.5})
    assert sys.modules["beside_config"].VALUE == 3 and cfg.optimizer.lr == 0.5
    assert cfg.model == load_config("digits/point_cls").model


def test_the_shipped_runtime_base_holds_no_second_set_of_defaults():
    assert plain(load_config("_base_/default_runtime")) == defaults()
