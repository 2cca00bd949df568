"""Finds and imports tasks: the packages in `pimm.tasks`, and those of the entry-point group `pimm.tasks`."""

import pkgutil
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from pimm.utils.errors import ConfigError

TASKS = "pimm.tasks"


@cache
def task_packages() -> tuple[str, ...]:
    """The import path of each task. None is imported."""
    folder = Path(__file__).parents[1] / "tasks"
    shipped = [f"{TASKS}.{module.name}" for module in pkgutil.iter_modules([str(folder)])]
    installed = [entry.module for entry in metadata.entry_points(group=TASKS)]
    return (*shipped, *installed)


def task_folders() -> list[Path]:
    """The folder of each task. None is imported."""
    folders: list[Path] = []
    for package in task_packages():
        spec = find_spec(package)
        if spec is None:
            raise ConfigError(f"The task {package} is installed as an entry point, but its package is missing.")
        folders.extend(map(Path, spec.submodule_search_locations or ()))
    return folders


def import_tasks() -> None:
    """Import every task, which registers its classes."""
    for package in task_packages():
        import_module(package)


def import_package(name: str) -> None:
    """Import a module and, if it is a package, every module in it."""
    folders = getattr(import_module(name), "__path__", ())
    for module in pkgutil.walk_packages(folders, f"{name}."):
        import_module(module.name)
