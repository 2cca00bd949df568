"""Sends commands to Slurm through submitit, as one job or as an array. Each machine is one task."""

import argparse
import getpass
import math
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pimm.jobs.task import WARNING, SlurmTask
from pimm.utils.errors import ConfigError, import_extra

DEFAULTS: dict[str, Any] = dict(time="4:00:00", partition=None, sbatch=[], save_seconds=120, max_requeues=100)
# Those that pimm sets for the job to work, with the flag that changes each.
_RESERVED = {"time": "--time", "signal": "--save-seconds", "nodes": "--num-machines", "array": "pimm sweep"}
_RESERVED |= {"ntasks": "--num-gpus", "ntasks-per-node": "--num-gpus", "output": "--job-dir", "error": "--job-dir"}


def add_slurm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--num-gpus", type=int, metavar="N", help="ranks per machine, with a GPU each unless device=cpu"
    )
    parser.add_argument("--num-machines", type=int, default=1, metavar="N", help="machines in a job")
    parser.add_argument("--time", help="the limit of one turn, as sbatch takes it (default: %(default)s)")
    parser.add_argument("--partition", help="default: the cluster's")
    parser.add_argument(
        "--sbatch", nargs="+", action="extend", metavar="KEY=VALUE", help="any other option of sbatch, such as mem=64G"
    )
    parser.add_argument(
        "--save-seconds", type=int, metavar="N", help="how long before the limit to save (default: %(default)s)"
    )
    parser.add_argument("--max-requeues", type=int, metavar="N", help="at the time limit (default: %(default)s)")
    parser.add_argument(
        "--job-dir", default="exp/jobs", metavar="DIR", help="for code and output (default: %(default)s)"
    )
    parser.add_argument("--dry-run", action="store_true", help="check, print what would be run, and write nothing")
    parser.set_defaults(**DEFAULTS)


def minutes_of(text: str) -> int:
    """Slurm's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, rounded up as Slurm does."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ConfigError(f"--time {text!r} must read like 90 (minutes), 4:00:00 or 2-00:00:00.")
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return math.ceil((86400 * int(match[1] or 0) + sum(map(math.prod, zip(parts, units, strict=False)))) / 60)


def _sbatch_options(words: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for word in words:
        if not (match := re.fullmatch(r"([a-z][a-z_-]+)(?:=(.*))?", word)):
            raise ConfigError(f"--sbatch {word!r} must be an option's long name without dashes, as in mem=64G.")
        if flag := _RESERVED.get(match[1].replace("_", "-")):
            raise ConfigError(f"--sbatch {word} is set by pimm. Use {flag}.")
        options[match[1].replace("-", "_")] = True if match[2] is None else match[2]
    return options


class Submitter:
    """`args` has the flags of `add_slurm_arguments`, and `configs` are those of the runs that it will send."""

    def __init__(self, args: argparse.Namespace, configs: Sequence[Any], job_dir: Path) -> None:
        self.job_dir = job_dir
        self.max_requeues = args.max_requeues
        minutes = minutes_of(args.time)
        if not 0 < args.save_seconds < 60 * minutes - 60:
            raise ConfigError(
                f"--time {args.time} leaves no time to train, since the job saves --save-seconds {args.save_seconds} "
                "before its limit, and Slurm may tell it a minute early."
            )
        if args.max_requeues < 0:
            raise ConfigError(f"--max-requeues {args.max_requeues} must be at least 0.")
        if re.search(r"[%\n\\]", str(job_dir)):
            raise ConfigError(f"Slurm would misread the path {str(job_dir)!r}. Name another with --job-dir.")
        workers = max(math.ceil(cfg.num_worker / args.num_machines) for cfg in configs)
        options = {"signal": f"{WARNING.name.removeprefix('SIG')}@{args.save_seconds}", "requeue": True}
        self.parameters = dict(
            job_name=job_dir.name,
            partition=args.partition,
            time=minutes,
            nodes=args.num_machines,
            ntasks_per_node=1,
            cpus_per_task=(args.num_gpus or 1) + workers,
            gpus_per_node=None if all(cfg.device == "cpu" for cfg in configs) else args.num_gpus,
            array_parallelism=getattr(args, "max_parallel", None) or 256,
            wckey=None,
            stderr_to_stdout=True,
            setup=['export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'],  # The srun of Slurm 22.05 does not inherit it.
            srun_args=["--kill-on-bad-exit"],
            additional_parameters=options | _sbatch_options(args.sbatch),
        )

    def _executor(self, commands: Sequence[Sequence[str]]) -> Any:
        submitit = import_extra("submitit", "slurm")

        class Executor(submitit.SlurmExecutor):  # type: ignore[name-defined]
            @classmethod
            def affinity(cls) -> int:
                return 1  # A script can be shown where there is no Slurm.

            def script(self) -> str:
                self.parameters["map_count"] = len(commands) if len(commands) > 1 else None
                return self._make_submission_file_text(self._submitit_command_str, "")

        executor = Executor(self.job_dir, max_num_timeout=self.max_requeues)
        comments = [f"# Runs: {line}" for command in commands for line in shlex.join(command).splitlines()]
        executor.update_parameters(**self.parameters | {"setup": [*comments, *self.parameters["setup"]]})
        return executor

    def script(self, commands: Sequence[Sequence[str]]) -> str:
        return self._executor(commands).script()

    def submit(self, commands: Sequence[Sequence[str]]) -> list[Any]:
        """submitit's job for each command."""
        refused = import_extra("submitit.core.utils", "slurm").FailedJobError
        try:
            executor = self._executor(commands)
            with _outside_any_job(), executor.batch():
                return [executor.submit(SlurmTask(command)) for command in commands]
        except refused as error:
            hint = " Without GPUs, add --options device=cpu." if "gres" in str(error).lower() else ""
            raise ConfigError(f"Slurm refused the job: {str(error).strip()}{hint}") from None


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A job sent from a shell of `srun --pty` would inherit that shell's CPUs, memory and count of tasks."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with import_extra("submitit.helpers", "slurm").clean_env() if "SLURM_JOB_ID" in os.environ else nullcontext():
        os.environ.update(settings)
        yield


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise ConfigError(
            "There is no sbatch on this machine. Run this where Slurm is, or see the script with --dry-run."
        )
    import_extra("submitit", "slurm")


def queued_jobs() -> set[str]:
    """The ids of this user's jobs that are waiting or running. Raises `OSError` if Slurm does not answer."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i", f"--user={getpass.getuser()}"]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # They filter.
    result = subprocess.run(command, capture_output=True, text=True, env=settings)
    if result.returncode:
        raise OSError(f"squeue failed: {result.stderr.strip()}")
    return set(result.stdout.split())
