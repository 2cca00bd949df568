"""Finds the cloud files in a folder and its subfolders, on a disk or in a bucket."""

from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from pimm.tasks.points.data.folders import find_split
from pimm.tasks.points.data.formats import FORMATS, is_cloud
from pimm.utils import fs
from pimm.utils.errors import ConfigError, some

#: The names that a folder of each split may have, in any case.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
#: The folder in which `pimm predict` keeps `<name>.json` for each file that it has written.
_RECEIPTS = ".pimm"


class Listing(NamedTuple):
    #: The cloud files, by their path from the folder that was asked for.
    clouds: dict[str, fs.AnyPath]
    #: The paths of the other files. Hidden files are not among them.
    others: list[str]

    def describe_others(self) -> str:
        return f"{len(self.others)} other file{'s' * (len(self.others) > 1)} left out: {some(self.others)}"


def list_folder(folder: fs.AnyPath, without: Collection[str] = ()) -> Listing:
    """All files at any depth, apart from the subfolders `without`, and runs and predictions in subfolders."""
    root = fs.absolute(folder).rstrip("/")
    paths = [PurePosixPath(file[len(root) + 1 :]) for file in fs.list_files(folder, recursive=True)]
    outputs = {path.parent for path in paths if path.name == "run.json" and len(path.parts) > 1}
    outputs |= {_receipted(path) for path in paths if _RECEIPTS in path.parts[1:-1]}

    listing = Listing({}, [])
    for path in sorted(paths):
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
        if is_hidden or (len(path.parts) > 1 and path.parts[0].lower() in without):
            continue
        if outputs.isdisjoint([path, *path.parents]) and is_cloud(folder / path):
            listing.clouds[str(path)] = folder / path
        else:
            listing.others.append(str(path))
    return listing


def list_split(data_root: str, split: str) -> Listing:
    """The files in `<data_root>/<split>`, by their path from `data_root`. The split may also be one file.

    The split "." is `data_root` itself, without the folders of validation and test data.
    """
    root = fs.as_path(data_root)
    if split == "." and root.is_file():
        return Listing({root.name: root}, [])
    path = find_split(data_root, split)
    if path.is_file():
        return Listing({split: path}, [])
    listing = list_folder(path, without=(*SPLIT_NAMES["val"], *SPLIT_NAMES["test"]) if split == "." else ())
    if not listing.clouds:
        raise ConfigError(f"split={split!r} is empty: no file in {path} ends in {', '.join(FORMATS)}.")
    clouds = {str(PurePosixPath(split, name)): file for name, file in listing.clouds.items()}
    return Listing(clouds, [str(PurePosixPath(split, name)) for name in listing.others])


def find_splits(data_root: str) -> dict[str, str]:
    """The folder of each of "train", "val" and "test" that is there. Without one for training, that is "."."""
    root = fs.as_path(data_root)
    if root.is_file():
        return {"train": "."}
    folders = {path.name.lower(): path.name for path in find_split(data_root, ".").iterdir() if _is_split(path)}
    found = {"train": "."}
    for split, names in SPLIT_NAMES.items():
        present = [folders[name] for name in names if name in folders]
        if len(present) > 1:
            raise ConfigError(f"{root} has both {present[0]}/ and {present[1]}/. Join them, or rename one.")
        if present:
            found[split] = present[0]
    return found


def _receipted(receipt: PurePosixPath) -> PurePosixPath:
    return PurePosixPath(*(part for part in receipt.with_suffix("").parts if part != _RECEIPTS))


def _is_split(path: fs.AnyPath) -> bool:
    return any(path.name.lower() in names for names in SPLIT_NAMES.values()) and path.is_dir()
