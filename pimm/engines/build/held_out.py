"""Refuses validation or test data that holds training samples."""

import logging
import os
from collections.abc import Mapping, Sized
from typing import Any

from pimm.config import Config
from pimm.config.config import leaves, plain
from pimm.datasets.builder import DATASETS
from pimm.datasets.protocol import is_stream, source_files_of
from pimm.utils import comm
from pimm.utils.arguments import parameters
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import is_url

logger = logging.getLogger("pimm")

# These say how samples are served, and not which.
_SERVING_ARGUMENTS = ("transform", "loop", "encoder", "test_cfg")
# A longer training set is compared at so many evenly spaced places.
_MOST_IDS = 500_000


def check_held_out(cfg: Config, name: str, dataset: Any, training_set: Any) -> None:
    """Raise if `dataset`, which is `data[name]`, overlaps the training set. All ranks call this together.

    `training_set` is None where it has not been built.
    """
    if name == "train" or cfg.data.get("allow_overlap"):
        return
    if overlap := comm.on_main(_describe_overlap, cfg, name, dataset, training_set):
        raise ConfigError(
            f"data.{name} {overlap}, so its score would not be a held-out one. Give it its own split or files. "
            "If the overlap is meant, set data.allow_overlap=True."
        )


def _describe_overlap(cfg: Config, name: str, dataset: Any, training_set: Any) -> str | None:
    held_out_files = _real_files(dataset)
    training_files = _real_files(training_set)
    if not held_out_files or not training_files:
        return _describe_repeated_entry(cfg, name)
    shared_files = sorted(held_out_files & training_files)
    if not shared_files:
        return None
    if not (_has_ids(dataset) and _has_ids(training_set)):
        return f"reads the training files {some(shared_files)}"
    shared_ids = sorted(_ids(dataset) & _ids(training_set))
    return f"holds training samples, such as {some(shared_ids)}" if shared_ids else None


def _describe_repeated_entry(cfg: Config, name: str) -> str | None:
    """For datasets that name no files. An entry with neither a split nor a path to forget was repeated on purpose."""
    entry = cfg.data[name]
    if _selection(entry) is None or _selection(entry) != _selection(cfg.data.get("train")):
        return None
    has_split = "split" in parameters(DATASETS.resolve(entry["type"]))[0]
    given = {key: entry[key] for key in entry if key not in ("type", *_SERVING_ARGUMENTS)}
    has_path = any(isinstance(value, str | os.PathLike) for _, value in leaves(plain(given)))
    if has_split or has_path:
        return "is the same dataset as data.train"
    logger.info(f"data.{name} repeats data.train, so its scores are those of the training data.")
    return None


def _selection(entry: Mapping[str, Any] | None) -> str | None:
    """The arguments that choose a dataset's samples, with their defaults."""
    if entry is None or DATASETS.problems(entry, "data"):
        return None
    kind = DATASETS.resolve(entry["type"])
    defaults = {name: parameter.default for name, parameter in parameters(kind)[0].items()}
    arguments = defaults | plain(entry) | {"type": kind}
    return repr(sorted((name, value) for name, value in arguments.items() if name not in _SERVING_ARGUMENTS))


def _real_files(dataset: Any) -> set[str]:
    return {str(file) if is_url(file) else os.path.realpath(file) for file in set(source_files_of(dataset))}


def _has_ids(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and hasattr(dataset, "sample_id") and not is_stream(dataset)


def _ids(dataset: Any) -> set[str]:
    stride = len(dataset) // _MOST_IDS + 1
    return {str(dataset.sample_id(index)) for index in range(0, len(dataset), stride)}
