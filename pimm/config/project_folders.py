"""Puts the folders of a user's configs on the Python path, where their files must not stand in for libraries.

A config may well be called `wandb.py` or `profile.py`, and pimm and torch import modules of those names.
"""

import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from pimm.utils.importing import is_installed

#: The folders that are on the path only because a config needs them.
added: set[str] = set()

_IMPORT_MACHINERY = (__name__, "importlib", "pkgutil")
# A config itself, and the modules that import what it names.
_SPEAK_FOR_A_CONFIG = ("__config__", "pimm.config.imports", "pimm.utils.importing")


def add(folder: str, first: bool) -> None:
    if folder in sys.path:
        return
    sys.path.insert(0 if first else len(sys.path), folder)
    added.add(folder)
    if LibraryFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), LibraryFinder)


class LibraryFinder:
    """Where a project's file and a library share a name, only configs and the code in that folder get the file."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_submodule = path is not None
        file = None if is_submodule else _project_file(name)
        if file is None or _is_imported_from(file.parent):
            return None
        library = PathFinder.find_spec(name, [folder for folder in sys.path if folder not in added])
        return library if library and library.origin and is_installed(Path(library.origin)) else None


def _project_file(name: str) -> Path | None:
    """A package does not count. It may be the user's own version of the library."""
    spec = PathFinder.find_spec(name, [folder for folder in sys.path if folder in added])
    return Path(spec.origin) if spec and spec.origin and spec.submodule_search_locations is None else None


def _is_imported_from(folder: Path) -> bool:
    """Whether the import under way comes from a config, or from the user's code in `folder`."""
    frame = inspect.currentframe()
    while frame and _is_within(frame.f_globals.get("__name__", ""), _IMPORT_MACHINERY):
        frame = frame.f_back
    importer = frame.f_globals if frame else {}
    name = importer.get("__name__", "")
    if name in _SPEAK_FOR_A_CONFIG:
        return True
    file = Path(importer.get("__file__") or "")
    is_library = is_installed(file) or _is_within(name, ["pimm"])  # A project may hold a venv, or be a clone of pimm.
    return file.is_relative_to(folder) and not is_library


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
