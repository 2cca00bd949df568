"""Divides a dataset's files into those to train on and those that are held out. A file is never in both."""

import logging
import os
from collections.abc import Collection, Sequence

from pimm.datasets.loading.order import permutation
from pimm.tasks.diffusion.data.items import Item, ShardMembers
from pimm.utils.errors import ConfigError, some
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

_SPLITS = ("train", "val", "all", None)
#: The split that a folder's name stands for.
_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def numbers_in_split(items: Sequence[Item], root: str, split: str | None, holdout: float) -> Sequence[int]:
    """The places in `items` of the files of `split`. `root` is the folder in which `train/` and `val/` may lie."""
    if split not in _SPLITS:
        raise ConfigError(f"split={split!r} must be 'train', 'val' or 'all'.")
    if holdout < 0 or (holdout >= 1 and not isinstance(holdout, int)):
        raise ConfigError(f"holdout={holdout} must be a share below 1, or a whole number of files.")
    if split == "all":
        return range(len(items))
    folders = _by_folder(items, root)
    if split is None:
        _check_one_split(folders, root)
        return range(len(items))
    training = sorted(folders.get("train", []) + folders.get(None, []))
    if split == "val":
        return folders["val"] if "val" in folders else _held_out_files(items, training, root, holdout)
    if folders.get("test"):
        logger.info(f"The {len(folders['test'])} files in {root}/test are left out.")
    if "val" in folders:
        return training
    held_out = _held_out(items, training, root, holdout)
    return [number for number in training if number not in held_out]


def _check_one_split(folders: Collection[str | None], root: str) -> None:
    names = [f"{name}/" for name in folders if name]
    if len(names) > 1:
        raise ConfigError(
            f"{root} has {' and '.join(names)}. Set split='train' or 'val', or 'all' to read them together."
        )


def _held_out_files(items: Sequence[Item], training: list[int], root: str, holdout: float) -> list[int]:
    """The places of the held-out files, which the log names."""
    held_out = sorted(_held_out(items, training, root, holdout))
    if held_out and not isinstance(items, ShardMembers):
        files = [os.path.relpath(items[number].name, root) for number in held_out]
        logger.info(f"Held out for validation: {some(files, 5)}.")
    return held_out


def _by_folder(items: Sequence[Item], root: str) -> dict[str | None, list[int]]:
    """The items of each split that the first folder in their path names. Those in no such folder are under None."""
    if isinstance(items, ShardMembers):
        runs = [(shard.path, range(*items.starts[place : place + 2])) for place, shard in enumerate(items.shards)]
    else:
        runs = [(item.name, range(number, number + 1)) for number, item in enumerate(items)]
    folders: dict[str | None, list[int]] = {}
    for name, numbers in runs:
        first, separator, _ = str(name).removeprefix(f"{root}/").partition("/")
        split = _FOLDERS.get(first.lower()) if separator else None
        folders.setdefault(split, []).extend(numbers)
    return folders


def _held_out(items: Sequence[Item], numbers: list[int], root: str, holdout: float) -> set[int]:
    """Loose files are chosen by a hash of their names, so that adding some to a folder moves few others."""
    if not holdout:
        return set()
    if isinstance(items, ShardMembers):
        shuffled = permutation(len(numbers), derive_seed("holdout"))
        return {numbers[place] for place in shuffled[: _count(len(numbers), holdout)]}
    names = {number: os.path.relpath(items[number].name, root) for number in numbers}
    ranked = sorted(set(names.values()), key=lambda name: derive_seed("holdout", ascii(name)))
    chosen = set(ranked[: _count(len(ranked), holdout)])
    return {number for number, name in names.items() if name in chosen}


def _count(files: int, holdout: float) -> int:
    count = holdout if isinstance(holdout, int) else max(round(holdout * files), 1)
    if count >= files:
        raise ConfigError(f"holdout={holdout} leaves none of the {files} files to train on. Set holdout=0.")
    return count
