"""Finds shipped configs, and the modules that lie beside a user's config."""

import hashlib
import importlib
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pimm.config import project_folders
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.fs import as_path, is_url, write_atomically
from pimm.utils.fs.cache import cache_dir

logger = logging.getLogger("pimm")

SHIPPED_PREFIX = "pimm::"
SNAPSHOT_VARIABLE = "PIMM_SNAPSHOT"
_recorders: list[list[str]] = []


def shipped_root() -> Path:
    """`pimm/configs` in a wheel, and `configs` in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped_names() -> list[str]:
    """The names by which the shipped configs can be run, such as `digits/point_cls`."""
    root = shipped_root()
    return sorted(path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.py"))


def in_snapshot(path: Path, snapshot: Path) -> Path:
    return snapshot / os.path.abspath(path).lstrip("/")


def as_submitted(path: Path) -> Path:
    """In a job of `pimm submit` or `pimm sweep`, the copy that was taken of this file or folder. Otherwise itself."""
    snapshot = os.environ.get(SNAPSHOT_VARIABLE)
    return copy if snapshot and os.path.exists(copy := in_snapshot(path, Path(snapshot))) else path


def find_config(name: str | os.PathLike[str], folder: Path) -> Path:
    """The file that `name` means: a path from `folder`, or else a shipped config. `pimm::` insists on the latter."""
    text = os.fspath(name)
    if is_url(text):
        return _download_config(text)
    local = folder / os.path.expanduser(text)
    if not text.startswith(SHIPPED_PREFIX) and os.path.isfile(as_submitted(local)):
        return Path(os.path.abspath(local))
    short = text.removeprefix(SHIPPED_PREFIX).removeprefix("configs/").removesuffix(".py")
    if short in shipped_names():
        return shipped_root() / f"{short}.py"
    if os.path.isdir(local):
        raise ConfigError(f"The config {text!r} is a folder. Name a .py file in it.")
    nearby = [os.path.join(os.path.dirname(text), path.name) for path in local.parent.glob("*.py")]
    shipped = [SHIPPED_PREFIX + option for option in shipped_names()]
    raise ConfigError(f"The config {text!r} does not exist.{suggest(text, nearby) or suggest(short, shipped)}")


def _download_config(url: str) -> Path:
    """Only the file itself, which is all that a run's config needs."""
    try:
        source = as_path(url).read_bytes()
    except FileNotFoundError:
        raise ConfigError(f"The config {url!r} does not exist.") from None
    path = cache_dir("configs", hashlib.blake2b(source, digest_size=8).hexdigest(), as_path(url).name)
    write_atomically(path, source)
    return path


def add_import_dir(folder: str | os.PathLike[str], first: bool = True) -> None:
    """Make the modules in `folder` importable, here and in loader workers."""
    path = os.path.abspath(as_submitted(Path(folder)))
    project_folders.add(path, first)
    importlib.invalidate_caches()
    for folders in _recorders:
        if path not in folders:
            folders.append(path)


@contextmanager
def recorded_import_dirs() -> Iterator[list[str]]:
    """The folders given to `add_import_dir` within the block."""
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def custom_import_names(spec: Any) -> list[str]:
    """The modules that a config's `custom_imports` names."""
    names = spec.get("imports") if isinstance(spec, Mapping) else None
    if isinstance(names, str):
        names = [names]
    for name in names or ():
        if not isinstance(name, str) or not name or name.startswith("."):
            raise ConfigError(f"custom_imports: {name!r} is not a module's name, such as 'my_hooks'.")
    return list(names or ())


def run_custom_imports(spec: Any, may_be_gone: bool = False) -> list[ModuleType]:
    """Import what `custom_imports` names. A module that `may_be_gone` is missed only when its classes are built."""
    modules = []
    for name in custom_import_names(spec):
        try:
            modules.append(importlib.import_module(name))
        except SyntaxError as error:
            raise ConfigError(f"custom_imports: {error.filename}, line {error.lineno}: {error.msg}") from None
        except ImportError as error:
            message = f"custom_imports: cannot import {name!r}: {error}."
            if not (may_be_gone or spec.get("allow_failed_imports")):
                raise ConfigError(
                    f"{message} Modules are found beside the config and in the working directory."
                ) from None
            logger.warning(message)
    return modules
