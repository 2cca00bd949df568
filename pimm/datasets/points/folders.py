"""Finds and reads point clouds that are stored as one folder of `.npy` files each."""

import json
import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from pimm.utils.errors import ConfigError, suggest

_LABELS = ("segment", "instance")
_COLUMNS = {"coord": 3, "normal": 3, "color": None, "strength": None}


def list_clouds(data_root: str, split: str) -> list[str]:
    """The sample folders of a split, which is a folder of them or a JSON file that lists them from `data_root`."""
    root = Path(data_root).expanduser()
    if not root.is_dir():
        raise ConfigError(f"data_root={data_root!r} is not a folder (looked at {root.absolute()}).")
    path = root / split
    if path.is_file():
        folders = _read_listing(path, root)
    elif path.is_dir():
        folders = _subfolders(path)
    else:
        present = sorted(name for name in os.listdir(root) if not name.startswith("."))
        hint = suggest(split, present) or f" It holds: {', '.join(present[:10]) or 'nothing'}."
        raise ConfigError(f"split={split!r} is not in {root}.{hint}")
    if not folders:
        raise ConfigError(f"split={split!r} is empty: {path} names no sample folder, such as scene0/ with coord.npy.")
    return folders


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


def read_cloud(folder: str, parts: Collection[str]) -> dict[str, np.ndarray]:
    """Those of `parts` that the folder holds, checked. Labels are int32 (N,), and the usual features float32 (N, C)."""
    wanted = {f"{part}.npy".lower(): part for part in parts}
    files = {wanted[name.lower()]: name for name in sorted(os.listdir(folder)) if name.lower() in wanted}
    try:
        if "coord" not in files:
            raise ValueError("coord.npy is missing.")
        cloud = {part: _read_part(os.path.join(folder, name), part) for part, name in files.items()}
        size = len(cloud["coord"])
        if not size:
            raise ValueError("the cloud is empty: coord.npy has no points.")
        for part in (*_COLUMNS, *_LABELS):
            if part in cloud and len(cloud[part]) != size:
                raise ValueError(f"{files[part]} has {len(cloud[part])} rows, but coord.npy has {size}.")
    except ValueError as error:
        raise ValueError(f"Sample {folder}: {error}") from error.__cause__
    return cloud


def _read_part(path: str, part: str) -> np.ndarray:
    name = os.path.basename(path)
    try:
        with open(path, "rb") as file:
            values = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"{name} is not a plain, whole .npy array ({error}).") from error
    if part not in _LABELS and part not in _COLUMNS:
        return values
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {values.dtype}.")
    return _labels(values, name) if part in _LABELS else _features(values, name, _COLUMNS[part])


def _labels(values: np.ndarray, name: str) -> np.ndarray:
    if values.ndim == 0 or values.size != len(values):
        raise ValueError(f"{name} has shape {values.shape}, and must hold one label per point.")
    values = values.reshape(-1)
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int32)
    if (labels != values).any():
        raise ValueError(f"{name} holds {values[labels != values][0]}, and labels must be whole numbers of 32 bits.")
    return labels


def _features(values: np.ndarray, name: str, columns: int | None) -> np.ndarray:
    if values.ndim == 1 and (columns is None or not values.size):
        values = values[:, None]
    if values.ndim != 2 or (values.size and columns not in (None, values.shape[1])):
        raise ValueError(f"{name} has shape {values.shape}, and must be (points, {columns or 'channels'}).")
    values = np.ascontiguousarray(values, dtype=np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds NaN or infinity, first in row {np.isfinite(values).all(axis=1).argmin()}.")
    return values
