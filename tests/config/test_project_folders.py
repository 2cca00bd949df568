"""Files beside a config that have the name of a library. Each case needs a process that has imported nothing yet."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pimm.checkpoint.weights import read_weights
from pimm.config.run_record import read_record
from tests.support import CONFIG, ROOT, assert_same, train, weights

LIBRARIES = ["copy", "random", "profile", "wandb", "yaml", "numpy", "torch"]
OWN_MODULE = """
from tests.support import Net

class OwnNet(Net):
    pass
"""


def pimm(*words):
    command = [sys.executable, "-m", "pimm", *words]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def configs():
    (folder := Path("configs")).mkdir()
    return folder


@pytest.mark.parametrize(
    ("command", "run"), [(["train"], "out"), (["sweep", "--grid", "epoch=2"], "out/epoch=2")], ids=["train", "sweep"]
)
def test_configs_may_have_the_names_of_libraries(configs, command, run):
    for name in LIBRARIES:
        (configs / f"{name}.py").write_text(CONFIG)
    pimm(*command, "--config-file", "configs/wandb.py", "--options", "save_path=out", "seed=0", "use_wandb=True")
    assert_same(dict(read_weights(run)), dict(weights(train("plain", seed=0))))
    assert list(Path(run).rglob("*.wandb"))


def test_the_user_s_code_gets_the_user_s_modules(configs):
    for name in ("sched", "wave", "datasets"):
        (configs / f"{name}.py").write_text(OWN_MODULE)
    (configs / "mailbox.py").write_text("from wave import OwnNet")
    (configs / "c.py").write_text(
        f"{CONFIG}\nfrom sched import OwnNet\ncustom_imports = dict(imports=['mailbox'])\n"
        "model = dict(type='datasets.OwnNet')"
    )
    pimm("train", "configs/c.py", "--options", "save_path=out")
    assert sorted(read_record(Path("out"))["code"]) == ["datasets.py", "mailbox.py", "sched.py", "wave.py"]
