"""Keeps in a run's folder which steps ran out of memory, so that a job which repeats them splits them alike."""

from pathlib import Path

from pimm.engines.step.stepper import Stepper
from pimm.utils import comm
from pimm.utils.fs import write_atomically

FOLDER = "splits"


def keep_in_folder(stepper: Stepper, run: Path) -> None:
    """Take in what earlier jobs noted, and from now on write down each split. All ranks call this together.

    Each rank has a file, since one that runs out of memory may be unable to tell the others.
    """
    for text in comm.on_main(_read_all, run / FOLDER):
        stepper.splits.add_json(text)
    path = run / FOLDER / f"rank_{comm.get_rank()}.json"
    stepper.on_split = lambda: write_atomically(path, stepper.splits.to_json().encode())


def _read_all(folder: Path) -> list[str]:
    return [path.read_text() for path in sorted(folder.glob("rank_*.json"))]
