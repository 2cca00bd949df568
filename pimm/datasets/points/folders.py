"""Finds and reads point clouds that are stored as one folder of `.npy` files each."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from pimm.datasets.points.arrays import checked_cloud
from pimm.utils.errors import ConfigError, suggest


def split_path(data_root: str, split: str) -> Path:
    """`<data_root>/<split>`, if that exists."""
    root = Path(data_root).expanduser()
    if not root.is_dir():
        raise ConfigError(f"data_root={data_root!r} is not a folder (looked at {root.absolute()}).")
    if not (root / split).exists():
        present = sorted(name for name in os.listdir(root) if not name.startswith("."))
        hint = suggest(split, present) or f" It holds: {', '.join(present[:10]) or 'nothing'}."
        raise ConfigError(f"split={split!r} is not in {root}.{hint}")
    return root / split


def list_clouds(data_root: str, split: str) -> list[str]:
    """The sample folders of a split, which is a folder of them or a JSON file that lists them from `data_root`."""
    path = split_path(data_root, split)
    folders = _read_listing(path, Path(data_root).expanduser()) if path.is_file() else _subfolders(path)
    if not folders:
        raise ConfigError(f"split={split!r} is empty: {path} names no sample folder, such as scene0/ with coord.npy.")
    return folders


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The names in a text file, one a line."""
    lines = map(str.strip, Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines())
    return [line for line in lines if line]


def _subfolders(path: Path) -> list[str]:
    with os.scandir(path) as entries:
        return sorted(e.path for e in entries if (e.is_dir() or _dangles(e)) and not e.name.startswith((".", "__")))


def _dangles(entry: os.DirEntry[str]) -> bool:
    """A link to a sample that has gone is listed, so that it fails by name instead of being passed over."""
    return entry.is_symlink() and not os.path.exists(entry.path)


def _read_listing(path: Path, root: Path) -> list[str]:
    try:
        names = json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. It must be a list of sample folders.") from None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'{path} must hold a list of sample folders, such as ["train/scene0", "train/scene1"].')
    folders = [root / name.strip().replace("\\", "/") for name in names]
    for name, folder in zip(names, folders, strict=True):
        if folder == root or not folder.is_dir():
            raise ConfigError(f"{path} lists {name!r}, which is not a sample folder under {root}.")
    return [str(folder) for folder in folders]


def read_arrays(folder: str, parts: Collection[str]) -> dict[str, np.ndarray]:
    """Those of `parts` that the folder holds, as they are stored."""
    wanted = {f"{part}.npy".lower(): part for part in parts}
    arrays = {}
    for name in sorted(os.listdir(folder)):
        if name.lower() in wanted:
            try:
                with open(os.path.join(folder, name), "rb") as file:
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


def file_key(path: Path, *settings: object) -> str:
    """A name for what is cached of a file with these settings. It changes when the file does."""
    status = path.stat()
    return hashlib.sha256(
        repr((str(path.resolve()), status.st_size, status.st_mtime_ns, settings)).encode()
    ).hexdigest()[:32]
