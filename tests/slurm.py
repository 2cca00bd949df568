"""A real Slurm of one node on loopback, from Debian's slurmctld, slurmd and slurm-client."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

needs_slurm = pytest.mark.skipif(not shutil.which("slurmctld") or not shutil.which("slurmd"), reason="needs Slurm")

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=main Nodes=node Default=YES State=UP
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=200).stdout


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, output_of("scontrol", "show", "job")
        time.sleep(0.2)


@contextmanager
def running_slurm():
    """Within the block, Slurm's commands go to a cluster of our own."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # Short, for its sockets.
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
            daemon = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(daemon.terminate)
        stack.callback(output_of, "scancel", "--partition=main")
        wait_until(lambda: "idle" in output_of("sinfo", "--noheader"), 60)
        yield
