"""`pimm sweep`: train a grid of overrides, here or as a Slurm array, and compare the runs.

Examples:
  pimm sweep config.py --grid optimizer.lr=1e-3,3e-3 seed=0,1 --options save_path=exp/rates
  pimm sweep config.py --grid optimizer.lr=1e-3,3e-3 --slurm --num-gpus 1 --max-parallel 4
"""

import argparse
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

from pimm.config.arguments import add_config_words
from pimm.jobs import slurm
from pimm.jobs.grid import expand_grid
from pimm.jobs.task import run_command
from pimm.utils.errors import ConfigError
from pimm.utils.logger import printable, show

if TYPE_CHECKING:
    from pimm.jobs.sweep import Sweep

_LONGEST_PAUSE = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_words(parser)
    parser.add_argument(
        "--grid", required=True, nargs="+", action="extend", metavar="KEY=A,B", help="one run for each combination"
    )
    parser.add_argument("--slurm", action="store_true", help="send a job array, instead of running them here in turn")
    parser.add_argument("--max-parallel", type=int, metavar="N", help="the most jobs of the array to run at once")
    parser.add_argument("--no-wait", action="store_true", help="leave once the array is submitted")
    slurm.add_slurm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    points = expand_grid(args.grid, args.options)
    _check_flags(args)

    from pimm.config import load_config
    from pimm.jobs.plan import new_job_dir
    from pimm.jobs.sweep import Sweep

    cfg = load_config(args.config_file, args.options)
    options = list(args.options)
    if cfg.seed is None and "seed" not in points[0].values:
        show("The config has no seed, so all runs share seed=0.")
        options.append("seed=0")
    sweep = Sweep(args, options, points, str(cfg.save_path or Path("exp", f"{Path(cfg.filename).stem}-sweep")))
    names = sweep.unfinished()
    show(printable(f"{len(points)} runs in {sweep.folder}, of which {len(points) - len(names)} are finished."))
    if interruption := names and (_run_on_slurm if args.slurm else _run_here)(args, sweep, names, new_job_dir(args)):
        show("Stopped. The same command goes on from here.")
        return 128 + interruption
    if args.dry_run or (names and args.no_wait):
        return 0
    show(printable("\n".join(sweep.summarize())))
    if left := sweep.unfinished():
        show(f"{len(left)} of the runs did not finish. The same command tries them again.", is_warning=True)
    return 1 if left else 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.max_parallel is not None and args.max_parallel < 1:
        raise ConfigError(f"--max-parallel {args.max_parallel} must be at least 1.")
    if not args.slurm:
        for name, default in (slurm.DEFAULTS | {"num_machines": 1, "max_parallel": None, "no_wait": False}).items():
            if getattr(args, name) != default:
                raise ConfigError(f"--{name.replace('_', '-')} takes effect only with --slurm.")
    elif not args.dry_run:
        slurm.require_slurm()


def _run_here(args: argparse.Namespace, sweep: "Sweep", names: list[str], job_dir: Path) -> int:
    """Returns the signal that stopped the sweep, or 0. A run that fails does not stop it."""
    from pimm.jobs.plan import freeze_code

    if args.dry_run:
        show(printable("\n".join(shlex.join(["pimm", *sweep.runs[name].words]) for name in names)))
        return 0
    freeze_code(job_dir, [sweep.runs[name] for name in names])
    sweep.note_started({name: sweep.job_of(name) for name in names})
    for number, name in enumerate(names, 1):
        show(f"\nRun {number} of {len(names)}: {name}")
        if received := run_command(sweep.runs[name].command(job_dir))[1]:
            return received[0]
    return 0


def _run_on_slurm(args: argparse.Namespace, sweep: "Sweep", names: list[str], job_dir: Path) -> int:
    """A run whose job is still in the queue is waited for, and not sent again."""
    from pimm.jobs.plan import freeze_code

    queued = slurm.queued_jobs() if any(map(sweep.job_of, names)) else set()
    if new := [name for name in names if sweep.job_of(name) not in queued]:
        runs = [sweep.runs[name] for name in new]
        submitter = slurm.Submitter(args, [run.cfg for run in runs], job_dir)
        commands = [run.command(job_dir) for run in runs]
        if args.dry_run:
            print(submitter.script(commands), flush=True)
            return 0
        freeze_code(job_dir, runs)
        sweep.note_started(dict.fromkeys(new))  # Finds a folder that cannot be written to, before any job is sent.
        jobs = submitter.submit(commands)
        sweep.note_started({name: job.job_id for name, job in zip(new, jobs, strict=True)})
        show(printable(f"Submitted {len(new)} runs as job {jobs[0].job_id.partition('_')[0]}. Output: {job_dir}"))
    if args.no_wait or args.dry_run:
        show("Run the same command later for the table and the report.")
    else:
        show("Waiting for the jobs. They go on after Ctrl-C, and the same command waits for them again.")
        _wait({job for job in map(sweep.job_of, names) if job})
    return 0


def _wait(jobs: set[str]) -> None:
    pause = 1.0
    while jobs:
        time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))
        try:
            left = jobs & slurm.queued_jobs()
        except OSError as error:
            show(printable(f"{error} Asking again."), is_warning=True)
            continue
        if left and left != jobs:
            show(f"Jobs still in the queue: {len(left)}")
        jobs = left
