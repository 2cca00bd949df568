"""`pimm submit`: train on Slurm, in a job that saves before its time limit, requeues itself and resumes.

Examples:
  pimm submit config.py --num-gpus 8 --time 4:00:00 --options save_path=exp/first
  pimm submit config.py --num-gpus 8 --num-machines 2 --sbatch mem=200G account=lab --dry-run
"""

import argparse
from pathlib import Path
from typing import Any

from pimm.config.arguments import add_config_words
from pimm.jobs.slurm import Submitter, add_slurm_arguments, require_slurm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_words(parser)
    add_slurm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from pimm.config import load_config
    from pimm.jobs.plan import freeze_code, new_job_dir, plan_run

    if not args.dry_run:
        require_slurm()
    job_dir = new_job_dir(args)
    save_path = str(load_config(args.config_file, args.options).save_path or Path("exp", job_dir.name))
    planned = plan_run(args, args.options, save_path)
    _check_folder(planned.cfg)
    submitter = Submitter(args, [planned.cfg], job_dir)
    commands = [planned.command(job_dir)]
    if args.dry_run:
        print(submitter.script(commands), flush=True)
        return 0
    freeze_code(job_dir, [planned])
    (job,) = submitter.submit(commands)
    without_gpus = "" if args.num_gpus or planned.cfg.device == "cpu" else " It has no GPU; --num-gpus asks for some."
    show(printable(f"Submitted job {job.job_id}.{without_gpus}\nRun folder: {save_path}\nOutput: {job.paths.stdout}"))
    show(f"To save and stop it: scancel {job.job_id}")
    return 0


def _check_folder(cfg: Any) -> None:
    """The job always resumes, so what `pimm train` would refuse is refused here."""
    from pimm.engines.run.remote import run_dir_of

    folder = run_dir_of(cfg)
    try:
        folder.claim()
        if cfg.resume is True and not folder.store.candidates(folder.earlier):
            raise ConfigError(f"resume=True, and {folder.location} holds no checkpoint. resume=auto starts afresh.")
    finally:
        folder.release()
