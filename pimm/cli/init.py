"""`pimm init`: write a small working project to edit.

Example:
  pimm init my-project --task segmentation
"""

import argparse
import shlex
import shutil
from pathlib import Path

import pimm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import printable, show

# Each folder here is one task's project. The lines of its config that begin with `pimm ` are shown as the next steps.
STARTERS = Path(pimm.__file__).with_name("starter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = sorted(config.parent.name for config in STARTERS.glob("*/config.py"))
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if it does not exist; no file is replaced")
    parser.add_argument("--task", choices=tasks, default="classification", help="what to train (%(default)s)")


def run(args: argparse.Namespace) -> int:
    folder, starter = args.folder.expanduser(), STARTERS / args.task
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
