"""The core knows no task, and someone else's task gets every command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CONFIG, ROOT

COMMANDS = """
import shlex, sys
from pimm.cli import main

print([main(shlex.split(line)) for line in sys.argv[1:]])
print(sorted(name for name in sys.modules if name.startswith("pimm.tasks.")))
"""


def in_new_process(*lines):
    """The output of these commands, their exit statuses, and the modules of pimm's tasks that they imported."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/fourth_task")])}
    process = subprocess.run([sys.executable, "-c", COMMANDS, *lines], env=variables, capture_output=True, text=True)
    *output, statuses, modules = process.stdout.splitlines()
    return "\n".join([*output, process.stderr]), json.loads(statuses), modules


def test_training_an_mlp_imports_no_task():
    Path("c.py").write_text(CONFIG)
    _, statuses, modules = in_new_process("train c.py")
    assert (statuses, modules) == ([0], "[]")


def test_a_task_that_is_installed_by_entry_point_gets_every_command():
    Path("ramp.json").write_text("[0.25, 0.375, 0.5]")
    output, statuses, _ = in_new_process(
        "init project --task series",
        "check project/config.py",
        "train project/config.py --options save_path=run",
        "inspect run --step 2",
        "export run exported",
        "predict exported ramp.json --output forecasts",
        "train project/config.py --options model.window=wide",
    )
    assert statuses == [0, 0, 0, 0, 0, 0, 2], output
    assert "a series of 3" in output
    assert "window='wide' must be an integer" in output
    assert json.loads(Path("forecasts/ramp.json").read_text()) == pytest.approx(0.625, abs=0.05)
