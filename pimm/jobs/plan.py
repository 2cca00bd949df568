"""Checks a run before it is sent off, and words the command that starts it or continues it."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pimm.config import Config, load_config
from pimm.jobs.snapshot import program_of, take_snapshot
from pimm.utils.errors import ConfigError
from pimm.utils.fs import free_name, local_output


class PlannedRun(NamedTuple):
    cfg: Config
    #: The arguments of `pimm`.
    words: list[str]

    def command(self, job_dir: Path) -> list[str]:
        return [sys.executable, str(program_of(job_dir)), *self.words]


def plan_run(args: argparse.Namespace, options: Sequence[str], save_path: str) -> PlannedRun:
    """Raises `ConfigError` with all that can be seen to be wrong without building anything."""
    from pimm.engines.defaults import check_components

    gpus = 1 if args.num_gpus is None else args.num_gpus
    machines = args.num_machines
    if gpus < 1 or machines < 1:
        raise ConfigError(f"--num-gpus {gpus} and --num-machines {machines} must be at least 1.")
    cfg = load_config(args.config_file, [*options, f"save_path={save_path}"])
    check_components(cfg)
    if cfg.batch_size % (ranks := gpus * machines):
        raise ConfigError(
            f"batch_size={cfg.batch_size} is the total over {ranks} ranks, so it must be a multiple of it."
        )
    if cfg.overwrite:
        raise ConfigError("overwrite=True would start the run afresh at each requeue. Name another save_path.")
    if cfg.resume is True and cfg.weight is not None:
        raise ConfigError("resume=True would go back to weight at each requeue. resume=auto continues save_path's run.")
    if cfg.wandb_key:  # The job inherits the environment, while its command is written to files.
        os.environ["WANDB_API_KEY"] = cfg.wandb_key
    kept = [word for word in options if word.partition("=")[0].strip(" +") not in ("save_path", "resume", "wandb_key")]
    ranks_flags = ["--num-gpus", str(gpus), "--num-machines", str(machines)] if ranks > 1 else []
    words = ["train", f"--config-file={cfg.filename}", *ranks_flags, "--options", *kept]
    return PlannedRun(cfg, [*words, f"save_path={save_path}", "resume=auto"])


def new_job_dir(args: argparse.Namespace) -> Path:
    """Not made yet."""
    name = f"{Path(args.config_file.rpartition('::')[2]).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path(os.path.abspath(local_output(args.job_dir) / name))
    return free_name(path) if path.exists() else path


def freeze_code(job_dir: Path, runs: Sequence[PlannedRun]) -> None:
    try:
        job_dir.mkdir(parents=True)
        take_snapshot(job_dir, {folder for run in runs for folder in run.cfg._import_dirs})
    except OSError as error:
        raise ConfigError(f"The code cannot be copied to {job_dir}: {error}. Name another --job-dir.") from None
