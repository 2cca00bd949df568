"""Finds and reads point clouds that are stored as one folder of `.npy` files each."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from pimm.tasks.points.data.arrays import checked_cloud
from pimm.utils import fs
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.fs.cache import written_once

_SIZES = ".sizes.json"
# The files of each remote sample folder, from one listing of its whole split.
_remote_files: dict[str, list[str]] = {}


def find_split(data_root: str, split: str) -> fs.AnyPath:
    """`<data_root>/<split>`, if that exists."""
    root = fs.as_path(data_root)
    if not root.is_dir():
        raise ConfigError(f"data_root={data_root!r} is not a folder (looked at {root.absolute()}).")
    if not (root / split).exists():
        present = sorted(path.name for path in root.iterdir() if not path.name.startswith("."))
        hint = suggest(split, present) or f" It holds: {', '.join(present[:10]) or 'nothing'}."
        raise ConfigError(f"split={split!r} is not in {root}.{hint}")
    return root / split


def local_root(data_root: str) -> Path:
    """For the datasets that cannot read from a URL."""
    if fs.is_url(data_root):
        raise ConfigError(f"data_root={data_root!r} must be a local folder for this dataset. Mount or download it.")
    return Path(data_root).expanduser()


def split_path(data_root: str, split: str) -> Path:
    """`find_split`, on the local disk."""
    local_root(data_root)
    return Path(str(find_split(data_root, split)))


def list_clouds(data_root: str, split: str) -> list[str]:
    """The sample folders of a split, which is a folder of them or a JSON file that lists them from `data_root`."""
    path = find_split(data_root, split)
    folders = _read_listing(path, fs.as_path(data_root)) if path.is_file() else _subfolders(path)
    if not folders:
        raise ConfigError(f"split={split!r} is empty: {path} names no sample folder, such as scene0/ with coord.npy.")
    return folders


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The names in a text file, one a line."""
    lines = map(str.strip, fs.as_path(path).read_bytes().decode("utf-8-sig").splitlines())
    return [line for line in lines if line]


def _list_remote(path: fs.AnyPath) -> list[str]:
    """The folders at any depth that hold files."""
    found: dict[str, list[str]] = {}
    for file in fs.list_files(path, recursive=True):
        found.setdefault(os.path.dirname(file), []).append(os.path.basename(file))
    _remote_files.update(found)
    return list(found)


def _subfolders(path: fs.AnyPath) -> list[str]:
    if isinstance(path, fs.RemotePath):
        names = {folder.removeprefix(path.url).lstrip("/").partition("/")[0] for folder in _list_remote(path)}
        return [str(path / name) for name in sorted(names) if name and not name.startswith((".", "__"))]
    with os.scandir(path) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__"))]
    return sorted(entry.path for entry in visible if entry.is_dir() or _dangles(entry))


def _dangles(entry: os.DirEntry[str]) -> bool:
    """A link to a sample that has gone is listed, so that it fails by name instead of being passed over."""
    return entry.is_symlink() and not os.path.exists(entry.path)


def _read_listing(path: fs.AnyPath, root: fs.AnyPath) -> list[str]:
    try:
        names = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. It must be a list of sample folders.") from None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'{path} must hold a list of sample folders, such as ["train/scene0", "train/scene1"].')
    folders = [root / name.strip().replace("\\", "/") for name in names]
    parents = {folder.parent for folder in folders if isinstance(folder, fs.RemotePath)}
    listed = {folder for parent in parents for folder in _list_remote(parent)}
    for name, folder in zip(names, folders, strict=True):
        if folder == root or not (str(folder) in listed or folder.is_dir()):
            raise ConfigError(f"{path} lists {name!r}, which is not a sample folder under {root}.")
    return [str(folder) for folder in folders]


def _file_names(folder: str) -> list[str]:
    if not fs.is_url(folder):
        return os.listdir(folder)
    if folder not in _remote_files:
        _list_remote(fs.as_path(folder))
    return _remote_files.get(folder, [])


def remote_arrays(folder: object, parts: Collection[str]) -> list[fs.Span]:
    """The files that `read_arrays` would fetch."""
    wanted = {f"{part}.npy".lower() for part in parts}
    names = _remote_files.get(folder, []) if isinstance(folder, str) else []
    return [fs.Span(f"{folder}/{name}") for name in names if name.lower() in wanted]


def array_files(path: str, parts: Collection[str]) -> list[str]:
    """The files that `read_arrays` would read, or `path` itself if it is a local file."""
    if fs.is_url(path):
        return [span.url for span in remote_arrays(path, parts)]
    if not os.path.isdir(path):
        return [path] if os.path.isfile(path) else []
    wanted = {f"{part}.npy".lower() for part in parts}
    return [os.path.join(path, name) for name in sorted(os.listdir(path)) if name.lower() in wanted]


def read_arrays(folder: str, parts: Collection[str]) -> dict[str, np.ndarray]:
    """Those of `parts` that the folder holds, as they are stored."""
    wanted = {f"{part}.npy".lower(): part for part in parts}
    arrays = {}
    for name in sorted(_file_names(folder)):
        if name.lower() in wanted:
            try:
                with fs.open_file(os.path.join(folder, name)) as file:
                    arrays[wanted[name.lower()]] = np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, OSError, EOFError) as error:
                raise ValueError(f"Sample {folder}: {name} is not a plain, whole .npy array ({error}).") from error
    return arrays


def checked_arrays(folder: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    if "coord" not in arrays:
        raise ValueError(f"Sample {folder}: coord.npy is missing.")
    return checked_cloud(arrays, folder, {part: f"{part}.npy" for part in arrays})


def read_cloud(folder: str, parts: Collection[str]) -> dict[str, np.ndarray]:
    """Those of `parts` that the folder holds, checked and converted as `checked_cloud` says."""
    return checked_arrays(folder, read_arrays(folder, parts))


def cached_folder(folder: Path, write: Callable[[Path], None]) -> Path:
    """`written_once`, which also writes the folder again if a file in it is missing or cut short."""

    def write_with_sizes(scratch: Path) -> None:
        write(scratch)
        sizes = {str(file.relative_to(scratch)): file.stat().st_size for file in scratch.rglob("*") if file.is_file()}
        (scratch / _SIZES).write_text(json.dumps(sizes))

    if folder.exists() and not _is_whole(folder):
        shutil.rmtree(folder, ignore_errors=True)
    return written_once(folder, write_with_sizes)


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def file_key(path: fs.AnyPath, *settings: object) -> str:
    """A name for what is cached of a file with these settings. It changes when the file does."""
    stamp = fs.file_stamp(path) or ()
    return hashlib.sha256(repr((str(path.resolve()), *stamp, settings)).encode()).hexdigest()[:32]
