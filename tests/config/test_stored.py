"""A run's folder is data, and is enough."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pimm.cli import main
from tests.support import CONFIG, ROOT

PARTS = """
import os
import pathlib

import torch

from pimm import DATASETS, MODELS
from tests.support import Net, Points

pathlib.Path(os.environ["TRACE"]).touch()
MODELS.register_module("ProjectNet", module=Net)


@DATASETS.register_module()
class Stored(Points):
    def __init__(self, path):
        super().__init__()
        self.x = torch.load(path)
"""
PROJECT = """
from pimm import HookBase


class Inline(HookBase):
    pass


custom_imports = dict(imports=["parts"])
epoch, batch_size, num_worker, device = 1, 4, 0, "cpu"
model = dict(type="ProjectNet")
data = dict(train=dict(type="Stored", path="data/train.pt"), val=dict(type="Stored", path="data/val.pt"))
optimizer = dict(type="SGD", lr=0.1)
hooks = [dict(type="ClsEvaluator"), dict(type=Inline)]
"""


def pimm(*words, cwd, state):
    """Returns the finished process, and whether it imported the project's module."""
    trace = Path(cwd, "trace").absolute()
    trace.unlink(missing_ok=True)
    variables = os.environ | {"PYTHONPATH": str(ROOT), "TRACE": str(trace), "XDG_STATE_HOME": str(state)}
    command = [sys.executable, "-m", "pimm", *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True), trace.exists()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a run in it, whose project has since lost its module."""
    import torch

    home = tmp_path_factory.mktemp("home")
    project = home / "project"
    (project / "data").mkdir(parents=True)
    torch.save(torch.randn(8, 4), project / "data/train.pt")
    torch.save(torch.randn(3, 4), project / "data/val.pt")
    (project / "parts.py").write_text(PARTS)
    (project / "config.py").write_text(PROJECT)
    process, _ = pimm("train", "config.py", "--options", "save_path=../run", cwd=project, state=home / "state")
    assert process.returncode == 0, process.stderr
    (project / "parts.py").write_text("raise RuntimeError('the project has moved on')")
    return home


def test_one_s_own_run_opens_from_anywhere_after_the_project_has_changed(home, tmp_path):
    process, _ = pimm("eval", home / "run", cwd=tmp_path, state=home / "state")
    assert process.returncode == 0, process.stderr
    recorded = json.loads((home / "run/run.json").read_text())["best"]["value"]
    assert json.loads(process.stdout.splitlines()[-1])["val/allAcc"] == pytest.approx(recorded)


def test_someone_else_s_run_executes_nothing_without_the_flag(home, tmp_path):
    process, has_imported = pimm("inspect", home / "run", cwd=tmp_path, state=tmp_path / "stranger")
    assert (process.returncode, has_imported) == (2, False)
    assert "--trust-code" in process.stderr
    process, has_imported = pimm("inspect", home / "run", "--trust-code", cwd=tmp_path, state=tmp_path / "stranger")
    assert (process.returncode, has_imported) == (0, True)
    assert "Inline" in process.stdout


@pytest.mark.parametrize("command", [["eval"], ["inspect"], ["test"]])
def test_code_that_was_added_to_a_stored_config_never_runs(home, command, capsys):
    shutil.copytree(home / "run", "run")
    with open("run/config.py", "a") as file:
        file.write("open('executed', 'w')\n")
    assert main([*command, "run"]) == 2
    assert "--trust-code" in capsys.readouterr().err
    assert not Path("executed").exists()


def test_no_secret_reaches_a_run_s_files_or_its_report(capsys):
    Path("c.py").write_text(CONFIG + "hf_token = 'hf_abcdefghijklmnopqrstuvwx'\nmirror = None")
    options = ["save_path=run", "+source=https://me:open-sesame@example.org/data", "wandb_key=0123456789abcdef"]
    assert main(["train", "c.py", "--options", *options]) == 0
    assert main(["report", "run"]) == 0
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in [*files, Path("report.html")]) + capsys.readouterr().out.encode()
    assert b"example.org/data" in written
    assert [secret for secret in (b"hf_abcdefgh", b"open-sesame", b"0123456789abcdef") if secret in written] == []
