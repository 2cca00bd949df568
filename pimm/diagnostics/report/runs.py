"""What a report needs from a run's folder. It only reads, and runs none of the folder's code."""

import errno
import fcntl
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pimm.config.run_record import RECORD, RECORD_VERSION, TEST_METRICS
from pimm.diagnostics.report.curves import Curve, read_metrics
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.fs import AnyPath, RemotePath, absolute, as_path, lease, list_files
from pimm.writers import jsonl

SPIKE = "spike/"
_MOST_SPIKES = 2048
_FOLDERS_OF_A_RUN = ("model", "result", "samples", "wandb")
_GRID = re.compile(r"step_(\d+)_(.+)")


class Grid(NamedTuple):
    """A picture that a hook has drawn."""

    step: int | None
    file: AnyPath


@dataclass
class Run:
    """One run, as read. `grids` has its pictures by series. `notes` say what the reader should know of the files."""

    folder: AnyPath
    name: str
    record: dict[str, Any] = field(default_factory=dict)
    status: str = "unknown"
    curves: dict[str, Curve] = field(default_factory=dict)
    test_metrics: dict[str, float] = field(default_factory=dict)
    grids: dict[str, list[Grid]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def entry(self, *keys: str, kind: Any = dict) -> Any:
        """What `run.json` holds under these nested keys, or None unless it is of this `kind`."""
        value: Any = self.record
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value if isinstance(value, kind) else None

    def seconds(self, of: str) -> dict[str, float]:
        """The time that the run spent in each of its "parts" or "hooks"."""
        spent = self.entry("time", of) or {}
        return {name: value for name, value in spent.items() if isinstance(value, int | float) and 0 < value < 1e12}

    def spikes(self) -> dict[int, dict[str, float]]:
        """The steps that `SpikeGuard` noted, in order, with their values by name."""
        found: dict[int, dict[str, float]] = defaultdict(dict)
        for tag, curve in self.curves.items():
            if tag.startswith(SPIKE):
                buckets = curve.buckets(_MOST_SPIKES)
                for step, value in zip(buckets.first.tolist(), buckets.high.tolist(), strict=True):
                    found[int(step)][tag.removeprefix(SPIKE)] = value
        return dict(sorted(found.items()))

    @property
    def step(self) -> int:
        """The last step. `run.json` is written only now and then, so the log may know better."""
        return max([self.entry("step", kind=int) or 0, *(curve.last.step for curve in self.curves.values())])


def read_runs(paths: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each path is a run's folder, or a folder that holds runs at any depth."""
    found = [folder for path in paths for folder in _find(as_path(absolute(path)))]
    folders = list({folder.resolve(): folder for folder in found}.values())
    return [_read(Run(folder, name)) for folder, name in zip(folders, _short_names(folders), strict=True)]


def _is_run(folder: AnyPath) -> bool:
    return (folder / RECORD).is_file() or (folder / jsonl.FILE).is_file()


def _find(path: AnyPath) -> list[AnyPath]:
    if path.is_file() and _is_run(path.parent) and path.name in (RECORD, jsonl.FILE):
        return [path.parent]
    if not path.exists():
        nearby = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise ConfigError(f"There is no folder {path}.{suggest(path.name, nearby)}")
    if runs := sorted(_runs_below(path, set()), key=str):
        return runs
    raise ConfigError(f"{path} holds no run: there is no {RECORD} or {jsonl.FILE}. Give a run's save_path.")


def _runs_below(folder: AnyPath, visited: set[AnyPath]) -> Iterator[AnyPath]:
    """A run may hold further runs, as when a fine-tuning is saved inside the run that it started from."""
    if folder.resolve() in visited:  # A link may lead back.
        return
    visited.add(folder.resolve())
    is_run = _is_run(folder)
    if is_run:
        yield folder
    for inner in _subfolders(folder):
        if not inner.name.startswith(".") and not (is_run and inner.name in _FOLDERS_OF_A_RUN):
            yield from _runs_below(inner, visited)


def _subfolders(folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, RemotePath):
        return [RemotePath(entry.url) for entry in folder.entries() if entry.is_folder]
    return [path for path in folder.glob("*") if path.is_dir()]


def _short_names(folders: list[AnyPath]) -> list[str]:
    """The fewest last parts of the paths that tell the folders apart."""
    paths = [str(folder).split("/") for folder in folders]
    parts = 1
    while len({tuple(path[-parts:]) for path in paths}) < len(paths):
        parts += 1
    return ["/".join(path[-parts:]) for path in paths]


def _read(run: Run) -> Run:
    _read_record(run)
    _read_curves(run)
    _read_test_metrics(run)
    run.grids = _grids_in(run.folder / "samples")
    run.grids |= {f"test {series}": grids for series, grids in _grids_in((run.folder / TEST_METRICS).parent).items()}
    return run


def _read_curves(run: Run) -> None:
    try:
        metrics = read_metrics(run.folder / jsonl.FILE)
    except OSError as error:
        run.notes.append(f"{jsonl.FILE} cannot be read: {error.strerror}.")
        return
    run.curves = metrics.curves
    if metrics.unreadable:
        lines = "line" if metrics.unreadable == 1 else "lines"
        run.notes.append(
            f"{jsonl.FILE} has {metrics.unreadable} unreadable {lines}, left out. "
            f"The first is line {metrics.first_unreadable}."
        )
    if metrics.is_torn and run.status != "running":
        run.notes.append(f"The last line of {jsonl.FILE} is cut short, and left out.")


def _read_test_metrics(run: Run) -> None:
    try:
        entries = json.loads((run.folder / TEST_METRICS).read_bytes()).items()
    except FileNotFoundError:
        return
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        run.notes.append(f"{TEST_METRICS} cannot be read: {error}.")
        return
    run.test_metrics = {name: value for name, value in entries if isinstance(value, float)}


def _grids_in(folder: AnyPath) -> dict[str, list[Grid]]:
    grids = defaultdict(list)
    for file in map(as_path, list_files(folder)):
        if file.suffix.lower() != ".png" or file.name.startswith("."):
            continue
        if match := _GRID.fullmatch(file.stem):
            grids[match[2]].append(Grid(int(match[1]), file))
        else:
            grids[file.stem].append(Grid(None, file))
    return {series: sorted(files, key=lambda grid: grid.step or 0) for series, files in grids.items()}


def _read_record(run: Run) -> None:
    try:
        record = json.loads((run.folder / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        run.notes.append(f"{RECORD} cannot be read: {error.strerror if isinstance(error, OSError) else error}.")
        return
    run.record = record if isinstance(record, dict) else {}
    if (version := run.entry("format_version", kind=int) or 0) > RECORD_VERSION:
        raise ConfigError(f"{run.folder / RECORD} has format_version {version}, which needs a later pimm. Upgrade it.")
    run.status = run.entry("status", kind=str) or run.status
    if run.status == "running" and not _may_be_held(run.folder):
        run.status = "killed"
        run.notes.append("The run never recorded its end, and no job holds this folder: it was killed, or is a copy.")


def _may_be_held(folder: AnyPath) -> bool:
    """Whether a job has the folder's lock, or the file system cannot tell."""
    if isinstance(folder, RemotePath):
        return lease.is_held(folder)
    try:
        with open(folder / ".lock", "rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)  # The kind of lock that a job of format 1 holds.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno != errno.ENOENT
    return False
