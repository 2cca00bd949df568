"""Signals, kills and launchers. These start real programs, because that is what they are about."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import build_trainer
from tests.support import CONFIG, ROOT, assert_same, rows

HOOK = '''
import os, signal, time
from pathlib import Path
from pimm import HOOKS, HookBase
from pimm.utils import comm

@HOOKS.register_module(force=True)
class Gate(HookBase):
    """Holds every step from the fourth on until the test opens the gate, which it does after it has struck."""

    def after_step(self):
        Path(f"pid{comm.get_rank()}.tmp").write_text(str(os.getpid()))
        if self.trainer.global_step == 4:
            os.replace(f"pid{comm.get_rank()}.tmp", f"pid{comm.get_rank()}")
            while not os.path.exists("open"):
                time.sleep(0.01)
                if self.trainer.run.signals.received():
                    Path(f"signalled{comm.get_rank()}").touch()
'''
SETTINGS = """
seed, epoch, num_worker, save_path = 0, 8, 2, "my run"
data = dict(train=dict(type=Points, augment=True))
custom_imports = dict(imports=["gate_hook"])
hooks = [dict(type="InformationWriter"), dict(type="CheckpointSaver"), dict(type="Gate")]
"""


class Job:
    def __init__(self, *flags, launcher=(), name="out"):
        Path("gate_hook.py").write_text(HOOK)
        Path("c.py").write_text(CONFIG + SETTINGS)
        self.output = Path(name)
        with open(self.output, "w") as file:
            self.process = subprocess.Popen(
                [sys.executable, *launcher, str(ROOT / "tools/train.py"), "--config-file", "c.py", *flags],
                stdout=file,
                stderr=file,
                env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
                start_new_session=True,
            )
        self.family = []

    def at_gate(self, ranks=1):
        """Wait until every rank is at the gate. Returns their process ids."""
        self.until(lambda: all(Path(f"pid{rank}").exists() for rank in range(ranks)))
        self.family = psutil.Process(self.process.pid).children(recursive=True)
        return [int(Path(f"pid{rank}").read_text()) for rank in range(ranks)]

    def until(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output.read_text()
            time.sleep(0.02)

    def end(self, open_gate=True):
        """(exit status, output), once no process of the job is left."""
        if open_gate:
            Path("open").touch()
        status, deadline = self.process.wait(200), time.monotonic() + 30
        while alive := [process for process in self.family if is_alive(process)]:
            assert time.monotonic() < deadline, alive
            time.sleep(0.02)
        return status, self.output.read_text()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_finishes_like_a_straight_run(tolerance=0.0):
    Path("open").touch()
    trainers = [build_trainer(load_config("c.py", [option])) for option in ("resume=auto", "save_path=straight")]
    for trainer in trainers:
        trainer.train()
    assert_same(read_weights("my run"), trainers[1], tolerance)
    assert [row["step"] for row in rows("my run")] == list(range(1, 25))


def test_ctrl_c_reaches_the_whole_group_saves_and_says_how_to_resume(capsys):
    job = Job()
    job.at_gate()
    assert main(["train", "--config-file", "c.py", "--options", "resume=auto"]) == 2
    assert "still running" in capsys.readouterr().err and len(job.family) == 2
    os.killpg(job.process.pid, signal.SIGINT)
    status, output = job.end()
    assert status == 130 and "Traceback" not in output, output
    assert torch.load("my run/model/model_last.pth")["global_step"] == 4
    words = shlex.split(re.search("To resume: (.*)", output)[1])
    assert words[1].endswith("train.py") and main(["train", *words[2:]]) == 0
    assert_finishes_like_a_straight_run()


def test_a_second_ctrl_c_leaves_at_once_and_frees_the_folder():
    job = Job()
    job.at_gate()
    job.process.send_signal(signal.SIGINT)
    job.until(lambda: "Ctrl-C again" in job.output.read_text())
    job.process.send_signal(signal.SIGINT)
    assert job.end(open_gate=False)[0] == 130
    assert_finishes_like_a_straight_run()


def has_died(process):
    """Dying takes a moment, in which a process is a zombie that still has threads."""
    try:
        return not is_alive(process) and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def test_a_dead_worker_ends_the_job():
    job = Job()
    job.at_gate()
    job.family[0].kill()
    job.until(lambda: has_died(job.family[0]))
    status, output = job.end()
    assert status == 1 and re.search("worker .* (killed|exited)", output), output


def test_a_signal_to_the_launcher_stops_all_ranks():
    job = Job("--num-gpus", "2")
    job.at_gate(2)
    job.process.send_signal(signal.SIGUSR1)
    time.sleep(0.5)
    status, output = job.end()
    assert status == 128 + signal.SIGUSR1 and "Traceback" not in output, output
    assert "--num-gpus 2" in re.search("To resume: (.*)", output)[1]
    assert_finishes_like_a_straight_run(tolerance=1e-5)


def test_a_dead_rank_ends_the_job_with_the_cause():
    job = Job("--num-gpus", "2")
    os.kill(job.at_gate(2)[1], signal.SIGKILL)
    status, output = job.end()
    assert status == 1 and "Rank 1 was killed by SIGKILL" in output, output


def test_ranks_do_not_outlive_torchrun():
    job = Job(launcher=["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"])
    job.at_gate(2)
    job.process.kill()
    assert job.end(open_gate=False)[0] == -signal.SIGKILL and len(job.family) == 4


def test_a_worker_whose_parent_died_while_it_was_starting_exits():
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    code = f"import time, pimm.utils.process as own; own.exit_with_parent({dead.pid}); time.sleep(100)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, timeout=60).stderr == b""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_machines_stop_on_a_signal_to_one_rank():
    flags = ["--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{free_port()}", "--machine-rank"]
    jobs = [Job(*flags, str(machine), name=f"out{machine}") for machine in range(2)]
    os.kill(jobs[0].at_gate(2)[1], signal.SIGTERM)
    results = [job.end() for job in jobs]
    assert [status for status, _ in results] == [143, 143], results
    assert torch.load("my run/model/model_last.pth")["global_step"] in (4, 5)


@pytest.mark.parametrize("words", [["--help"], ["train", "--confg-file", "x"]])
def test_help_and_typos_need_no_torch(words):
    code = f"import sys, pimm.cli; pimm.cli.main({words}); print(list({{'torch', 'mmengine'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.endswith(
        "[]\n"
    )
