"""`pimm init`: write a small working project to edit."""

import argparse
import shlex
import shutil
from pathlib import Path

import pimm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import printable, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if it does not exist; no file is replaced")


def run(args: argparse.Namespace) -> int:
    folder, files = args.folder.expanduser(), sorted(Path(pimm.__file__).with_name("starter").glob("*.py"))
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise ConfigError(f"{folder} already has {', '.join(taken)}. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error}") from None
    place = f"./{folder}" if str(folder).startswith("-") else str(folder)
    steps = [shlex.join(["cd", place]), "pimm check --config-file config.py", "pimm train --config-file config.py"]
    show(printable("\n  ".join([f"Wrote {', '.join(file.name for file in files)} to {folder}. Next:", *steps])))
    return 0
