"""Ranks that Slurm starts, and ranks on two machines."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pimm.checkpoint.weights import read_weights
from pimm.engines.build.slurm import slurm_task
from tests.cli.test_processes import HOOK, SETTINGS, assert_finishes_like_a_straight_run
from tests.slurm import needs_slurm, output_of, running_slurm, wait_until
from tests.support import CONFIG, ROOT, assert_same, train

STEP = dict(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="20", SLURM_STEP_TASKS_PER_NODE="8(x2),4")
STEP |= dict(SLURM_STEP_NODELIST="gpu[07-08,12]", SLURM_PROCID="17", SLURM_LOCALID="1", SLURM_NODEID="2")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, (17, 20, 1, 4, 2, 3, "gpu07")),
        (STEP | dict(SLURM_STEP_NODELIST="r[1-2]n[03,9],big"), (17, 20, 1, 4, 2, 3, "r1n03")),
        (STEP | dict(SLURM_PTY_PORT="4000"), None),
        (dict(SLURM_JOB_ID="7", SLURM_NTASKS="8", SLURM_PROCID="0", SLURM_LOCALID="0"), None),
    ],
    ids=["srun", "two-brackets", "interactive-shell", "batch-script"],
)
def test_the_place_of_a_task(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert ((task := slurm_task()) and task[:7]) == expected


@needs_slurm
def test_the_documented_script_trains_on_srun_s_tasks_and_requeues(monkeypatch):
    Path("gate_hook.py").write_text(HOOK)
    Path("config.py").write_text(CONFIG + SETTINGS)
    shutil.copy("config.py", "c.py")
    script = re.search(r"```bash\n(#!/bin/bash.*?)```", (ROOT / "docs/scale.md").read_text(), re.DOTALL)[1]
    script = re.sub("#SBATCH --nodes.*", "#SBATCH --ntasks-per-node=2", script).replace(
        "exp/job-$SLURM_JOB_ID", "my run"
    )
    Path("job.sh").write_text(script.replace("pimm train", f"{sys.executable} -m pimm train"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with running_slurm():
        job = output_of("sbatch", "--parsable", "--output=out", "job.sh").strip()
        wait_until(lambda: Path("pid0").exists() and Path("pid1").exists())
        output_of("scancel", "--signal=USR1", job)
        wait_until(lambda: Path("signalled0").exists() and Path("signalled1").exists())
        Path("open").touch()
        wait_until(lambda: "PENDING" in output_of("squeue", "--noheader", "--format=%T"))
        output_of("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would hold it for two minutes.
        wait_until(lambda: not output_of("squeue", "--noheader"))
    output = Path("out").read_text()
    assert output.count("cpu on 2 ranks") == 2 and "Stopped by SIGUSR1" in output and "Finished" in output, output
    assert_finishes_like_a_straight_run(tolerance=1e-5)


@pytest.fixture
def two_machines():
    """Two network namespaces on one link. In both, the host's name resolves to loopback or to nothing of theirs."""
    names = [f"pimm{os.getpid()}{side}" for side in "ab"]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode

    if not shutil.which("ip") or any(ip("netns", "add", name) for name in names):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.99.0.{number}/24", "dev", "wire")
            assert not ip("-n", name, "link", "set", "wire", "up") and not ip("-n", name, "link", "set", "lo", "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip("netns", "delete", name)


def test_two_machines_find_their_link_without_gloo_socket_ifname(two_machines):
    Path("c.py").write_text(CONFIG)
    shared = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    shared |= dict(PYTHONPATH=str(ROOT), WORLD_SIZE="2", MASTER_ADDR="10.99.0.1", MASTER_PORT="29500")
    command = [sys.executable, "-m", "pimm", "train", "--config-file", "c.py", "--options", "seed=1", "save_path=two"]
    ranks = [
        subprocess.Popen([*machine, *command, "dist_timeout=100"], env=shared | dict(RANK=str(rank)))
        for rank, machine in enumerate(two_machines)
    ]
    assert [rank.wait(200) for rank in ranks] == [0, 0]
    assert_same(read_weights("two"), train("one"), tolerance=1e-5)
