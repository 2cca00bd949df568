"""Reads this process's place among the tasks of `srun` from Slurm's variables."""

import os
import re
from typing import NamedTuple


class SlurmTask(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    machine_rank: int
    machines: int
    #: Where rank 0 listens.
    host: str
    port: int

    def become_rank(self) -> None:
        """Set the variables that torch's launcher would have set."""
        numbers = dict(RANK=self.rank, WORLD_SIZE=self.ranks, LOCAL_RANK=self.local_rank)
        numbers.update(LOCAL_WORLD_SIZE=self.local_ranks, MASTER_PORT=self.port, PIMM_SLURM_RANKS=self.ranks)
        os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR=self.host)


def slurm_task() -> SlurmTask | None:
    """None unless `srun` started several tasks. A batch script itself, or a shell from `srun --pty`, is only one."""
    variables = os.environ
    is_script = "SLURM_STEP_ID" not in variables and "SLURM_STEP_NUM_TASKS" not in variables
    ranks = int(variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS") or 1)
    if ranks == 1 or is_script or "SLURM_PTY_PORT" in variables:
        return None
    # Such as "8(x2),4" and "gpu[07-08,12],big1".
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", str(ranks)))
    per_machine = [int(tasks) for tasks, times in counts for _ in range(int(times or 1))]
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables.get("SLURM_STEP_NODELIST", ""))
    machine_rank = int(variables.get("SLURM_NODEID", 0))
    # Below the ports that Linux hands out by itself, and apart for the jobs and steps that share a machine.
    port = 15000 + (int(variables.get("SLURM_JOB_ID", 0)) * 16 + int(variables.get("SLURM_STEP_ID", 0))) % 15000
    return SlurmTask(
        rank=int(variables["SLURM_PROCID"]),
        ranks=ranks,
        local_rank=int(variables["SLURM_LOCALID"]),
        local_ranks=per_machine[machine_rank],
        machine_rank=machine_rank,
        machines=len(per_machine),
        host=variables.get("MASTER_ADDR") or (hosts.split(",")[0] if len(per_machine) > 1 else "127.0.0.1"),
        port=int(variables.get("MASTER_PORT") or port),
    )
