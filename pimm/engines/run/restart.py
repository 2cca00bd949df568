"""Lets a rank ask its launcher to start all ranks again, which then continue the run from its last checkpoint."""

import os
from pathlib import Path
from typing import Any

from pimm.utils.fs import write_atomically

#: Set by the launcher: the file to which a rank writes the run's folder.
REQUEST_FILE = "PIMM_RESTART_FILE"
#: Set by the launcher for the ranks that it has started again: the run's folder.
RESTARTED_RUN = "PIMM_RESTARTED_RUN"


def request(run: str) -> bool:
    """Ask for a restart. False if no launcher listens."""
    if REQUEST_FILE not in os.environ:
        return False
    write_atomically(Path(os.environ[REQUEST_FILE]), os.fsencode(run))
    return True


def options() -> dict[str, Any]:
    """The overrides that make a restarted job continue its run."""
    if RESTARTED_RUN not in os.environ:
        return {}
    return {"save_path": os.environ[RESTARTED_RUN], "resume": "auto", "overwrite": False}
