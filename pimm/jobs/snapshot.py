"""Copies the user's code, so that a job which starts or resumes later runs what was submitted.

The copy of `/home/me/project/model.py` is `<snapshot>/home/me/project/model.py`. Only Python files are copied, and what
lies beside them is linked. The job keeps its working directory, and a config its own path, so data stays where it is.
"""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import pimm
from pimm.config import project_folders
from pimm.config.imports import SNAPSHOT_VARIABLE, in_snapshot, shipped_root
from pimm.utils.importing import is_installed

_FOLDER_OF_PIMM = Path(pimm.__file__).parents[1]
_PROGRAM = '''"""The pimm command, on the code in the folder `code` beside this file."""

import os
import sys

os.environ[{variable!r}] = {snapshot!r}
sys.path[:0] = {folders!r}

if __name__ == "__main__":
    from pimm.cli import main

    sys.exit(main())
'''


def program_of(job_dir: Path) -> Path:
    """The script that stands for the `pimm` command in a job."""
    return job_dir / "run_pimm.py"


def take_snapshot(job_dir: Path, import_dirs: Iterable[str]) -> None:
    """Copy the user's code, but no installed package. Call it after loading the configs that have `import_dirs`."""
    snapshot = job_dir / "code"
    on_path = _folders_on_path()
    roots = {*on_path, *map(Path, filter(os.path.isdir, import_dirs))}
    if not is_installed(shipped_root()):  # In a clone, the shipped configs are edited like any others.
        roots |= {config.parent for config in shipped_root().rglob("*.py")}
    with_code = set()
    for folder in (*roots, *_folders_of_imported_modules()):
        with_code.update([folder, *folder.parents])
    for root in sorted(roots):
        _copy(root, snapshot, with_code)
    added_by_configs = set(map(Path, project_folders.added)) - {_FOLDER_OF_PIMM}  # The job's config adds them again.
    folders = [str(in_snapshot(folder, snapshot)) for folder in on_path if folder not in added_by_configs]
    text = _PROGRAM.format(variable=SNAPSHOT_VARIABLE, snapshot=str(snapshot), folders=folders)
    program_of(job_dir).write_text(text, encoding="utf-8")


def _folders_on_path() -> list[Path]:
    entries = [*sys.path, str(_FOLDER_OF_PIMM)]
    folders = dict.fromkeys(Path(os.path.abspath(entry)) for entry in entries)
    return [folder for folder in folders if folder.is_dir() and not is_installed(folder)]


def _folders_of_imported_modules() -> set[Path]:
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    folders = {Path(file).parent for file in files if isinstance(file, str)}
    return {folder for folder in folders if folder.is_absolute() and not is_installed(folder)}


def _copy(folder: Path, snapshot: Path, with_code: set[Path]) -> None:
    """It enters only packages and the folders `with_code`, since any other may hold a million samples."""
    if (copy := in_snapshot(folder, snapshot)).exists():
        return
    copy.mkdir(parents=True)
    for path in folder.iterdir():
        if path in with_code or os.path.isfile(path / "__init__.py"):
            _copy(path, snapshot, with_code)
        elif path.suffix.lower() == ".py" and path.is_file():
            shutil.copy2(path, copy / path.name)
        elif not path.name.startswith((".", "__pycache__")) and not snapshot.is_relative_to(path):
            (copy / path.name).symlink_to(path)
