"""`pimm init`: write a small working project to edit.

Example:
  pimm init my-project --task segmentation
"""

import argparse
import shlex
import shutil
from pathlib import Path

from pimm.utils.discovery import task_folders
from pimm.utils.errors import ConfigError
from pimm.utils.logger import printable, show


def starters() -> dict[str, Path]:
    """Each project in a task's `starters/`. The lines of its config that begin with `pimm ` are its next steps."""
    configs = (config for task in task_folders() for config in task.glob("starters/*/config.py"))
    return {config.parent.name: config.parent for config in configs}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = sorted(starters())
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if it does not exist; no file is replaced")
    parser.add_argument("--task", choices=tasks, default="classification", help="what to train (%(default)s)")


def run(args: argparse.Namespace) -> int:
    folder = args.folder.expanduser()
    starter = starters()[args.task]
    names = sorted(file.name for file in starter.iterdir() if file.name != "__pycache__")
    if taken := [name for name in names if (folder / name).exists()]:
        raise ConfigError(f"{folder} already has {', '.join(taken)}. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            copy = shutil.copytree if (starter / name).is_dir() else shutil.copyfile
            copy(starter / name, folder / name)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error}") from None
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    lines = map(str.strip, (starter / "config.py").read_text(encoding="utf-8").splitlines())
    steps = [shlex.join(["cd", place]), *(line for line in lines if line.startswith("pimm "))]
    show(printable("\n  ".join([f"Wrote {', '.join(names)} to {folder}. Next:", *steps])))
    return 0
