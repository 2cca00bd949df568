"""The `model/` folder of a run. Whatever bears a checkpoint's name in it is whole."""

import logging
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pimm.checkpoint.files import read_file, stored_checksum, sync_folder, verify_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.sharded import STATE_FILE, Target, read_shards, verify_folder
from pimm.utils import comm
from pimm.utils.errors import CheckpointError, ConfigError
from pimm.utils.fs import AnyPath, as_path, free_name, remove

logger = logging.getLogger("pimm")

LAST = "model_last"
BEST = "model_best"
_STEP = re.compile(r"step_(\d+)(\.pth)?")
OUR_NAMES = re.compile(r"(step_\d+|epoch_\d+|model_last|model_best)(\.pth)?")
_SCRATCH = (".saving.tmp", ".link.tmp", ".old.tmp")


def state_file(path: AnyPath) -> AnyPath:
    return path / STATE_FILE if path.is_dir() else path


def verify_together(path: AnyPath) -> None:
    """Raise `CheckpointError` on all ranks if the checkpoint is damaged. They share the reading."""
    problem = None
    try:
        if path.is_dir():
            verify_folder(path, comm.get_rank(), comm.get_world_size())
        elif comm.is_main_process():
            verify_file(path)
    except CheckpointError as error:
        problem = str(error)
    if problem := comm.first_of(problem):
        raise CheckpointError(problem)


def complete(path: AnyPath, content: Any, target: Target | None = None) -> Any:
    """`content`, a part of what `state_file(path)` holds, as it was before saving."""
    return decode(content, read_shards(path, content, target) if path.is_dir() else None)


def has_checksum(path: AnyPath) -> bool:
    """Whether it bears a checksum, as all do that pimm has written."""
    return stored_checksum(state_file(path)) is not None


class Found(NamedTuple):
    """A checkpoint that a resume could start from. One that cannot be read stands at its name's step, or else last."""

    position: tuple[float, int, bool]  # The step, the rounds done, and whether the round is closed.
    path: Any
    run_id: str | None = None
    names: Sequence[str] = ()
    is_readable: bool = True


def position_of(content: Mapping[str, Any]) -> tuple[float, int, bool]:
    return content.get("global_step", 0), int(content.get("epoch", 0)), content.get("round_is_closed", True)


def look_at(path: AnyPath) -> Found | None:
    """Where a checkpoint stands in its run. None for a file of weights alone."""
    try:
        content = read_file(state_file(path), mmap=True)
    except (CheckpointError, ConfigError):
        step = _STEP.fullmatch(path.name)
        return Found((int(step[1]) if step else math.inf, 0, False), path, is_readable=False)
    if not isinstance(content, dict) or "optimizer" not in content:
        return None
    return Found(position_of(content), path, content.get("run", {}).get("run_id"), content.get("names", ()))


def _link_or_copy(source: Any, target: Any) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        with open(target, "rb") as file:
            os.fsync(file.fileno())


class Checkpoints:
    """Choosing among the checkpoints in a folder, local or remote."""

    def __init__(self, folder: AnyPath) -> None:
        self.folder = folder

    def _search(self) -> list[Found]:
        raise NotImplementedError

    def candidates(self, record: Mapping[str, Any] | None = None, initial: Any = None) -> list[AnyPath]:
        raise NotImplementedError

    def distinct(self) -> list[AnyPath]:
        """One checkpoint for each step that has any, oldest first."""
        return list({found.position[0]: found.path for found in reversed(self._search())}.values())

    def before(self, step: int) -> Path | None:
        """The newest checkpoint that was saved before step number `step` ran."""
        return next((found.path for found in self._search() if found.is_readable and found.position[0] < step), None)

    def newest_intact(self, record: Mapping[str, Any] | None = None, initial: Any = None) -> AnyPath | None:
        """The first of the `candidates` that is not damaged. None if there are none. All ranks call this together."""
        problems = []
        for path in comm.on_main(self.candidates, record, initial):
            try:
                verify_together(path)
            except CheckpointError as error:
                problems.append(str(error))
            else:
                for problem in problems:
                    logger.warning(f"{problem} Passing over it for {path.name}.")
                return path
        if problems:
            remedy = "Name another with weight=... resume=True, or start afresh with overwrite=True."
            raise CheckpointError("\n".join([f"No checkpoint in {self.folder} is intact. {remedy}", *problems]))
        return None


class CheckpointStore(Checkpoints):
    """The checkpoints in a local folder. Only rank 0 may call the methods that change the folder."""

    folder: Path

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.superseded = folder / "superseded"

    def steps(self) -> list[tuple[int, Path]]:
        """The `step_<N>` checkpoints, newest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(((int(m[1]), self.folder / m[0]) for m in map(_STEP.fullmatch, names) if m), reverse=True)

    def named(self, name: str) -> Path | None:
        """The file or the sharded folder of that name."""
        return next((path for path in (self.folder / f"{name}.pth", self.folder / name) if path.exists()), None)

    def _search(self) -> list[Found]:
        """Newest first: what bears one of our names, and whatever else pimm wrote that lies here or beside here."""
        places = [self.folder, self.folder.parent] if self.folder.name == "model" else [self.folder]
        others = [
            path for place in places for path in place.glob("*") if path.name not in _SCRATCH and has_checksum(path)
        ]
        paths = dict.fromkeys([*(path for _, path in self.steps()), *self.entries(), *sorted(others)])
        return sorted(filter(None, map(look_at, paths)), key=lambda found: found.position, reverse=True)

    def candidates(self, record: Mapping[str, Any] | None = None, initial: Any = None) -> list[AnyPath]:
        """What a resume may start from, newest first, whatever its name.

        Under a name of the user's, a checkpoint does not count if it is of another run than that of the folder's
        `record`, or is the run's `initial` weights.
        """
        initial = initial and as_path(initial).resolve()

        def counts(found: Found) -> bool:
            is_foreign = found.is_readable and record and found.run_id != record.get("run_id")
            return bool(OUR_NAMES.fullmatch(found.path.name)) or not (is_foreign or found.path.resolve() == initial)

        return [found.path for found in self._search() if counts(found)]

    def scratch(self) -> Path:
        """Where a checkpoint is written before it gets its name."""
        return self.folder / ".saving.tmp"

    def publish(self, step: int | None, names: Iterable[str], keep_last: int) -> None:
        """Name the finished scratch checkpoint. Without a `step` it cannot be resumed from, and gets `names` alone."""
        if step is not None:
            names = (f"step_{step}", LAST, *names)
        for name in names:
            self._alias(self.scratch(), name)
        remove(self.scratch())
        sync_folder(self.folder)
        for path in [path for _, path in self.steps() if has_checksum(path)][keep_last:]:
            self._discard(path)

    def _alias(self, source: Path, name: str) -> None:
        link = self.folder / ".link.tmp"
        file = self.folder / f"{name}.pth"
        folder = self.folder / name
        for foreign in [path for path in (file, folder) if path.exists() and not has_checksum(path)]:
            self._supersede(foreign)
        remove(link)
        if source.is_dir():
            shutil.copytree(source, link, copy_function=_link_or_copy)
            sync_folder(link)
            self._discard(folder)
            os.replace(link, folder)
            self._discard(file)
        else:
            _link_or_copy(source, link)
            os.replace(link, file)
            self._discard(folder)

    def _discard(self, path: Path) -> None:
        """A folder loses its name before its files, so that a kill cannot leave half a checkpoint."""
        if path.is_dir():
            remove(self.folder / ".old.tmp")
            path = path.rename(self.folder / ".old.tmp")
        remove(path)

    def _supersede(self, path: Path) -> None:
        path.rename(free_name(self.superseded / path.name))
        logger.info(f"Moved {path.name} to {self.superseded}.")

    def rewind(self, resumed: AnyPath) -> bool:
        """Move aside what a later resume would prefer to `resumed`, or the run would overwrite. True if there was any.

        It also gives `resumed` those of its names that a kill, or the user, has left it without.
        """
        for name in _SCRATCH:
            remove(self.folder / name)
        here = look_at(resumed) or Found((0, 0, False), resumed)
        moved = False
        for found in self._search():
            if found.run_id == here.run_id or not found.is_readable:
                is_in_the_way = found.position > here.position
            else:
                is_in_the_way = bool(OUR_NAMES.fullmatch(found.path.name))
            if is_in_the_way and not (isinstance(resumed, Path) and found.path.samefile(resumed)):
                self._supersede(found.path)
                moved = True
        is_here = resumed.resolve().parent in (self.folder.resolve(), self.folder.resolve().parent)
        if is_here and has_checksum(resumed):
            for name in (f"step_{here.position[0]}", LAST, *here.names):
                if (named := self.named(name)) is None or not _same(state_file(named), state_file(resumed)):
                    self._alias(here.path, name)
        return moved

    def entries(self) -> list[Path]:
        """Everything here that bears the name of a checkpoint."""
        return sorted(path for path in self.folder.glob("*") if OUR_NAMES.fullmatch(path.name))


def _same(first: Any, second: Any) -> bool:
    if not (first.exists() and second.exists()):
        return False
    return first.samefile(second) or (
        stored_checksum(first) is not None and stored_checksum(first) == stored_checksum(second)
    )
