"""The `model/` folder of a run. Whatever bears a checkpoint's name in it is whole."""

import logging
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pimm.checkpoint.files import read_file, seal_of, sync_folder, verify_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.sharded import STATE_FILE, read_shards, verify_folder
from pimm.utils import comm
from pimm.utils.errors import CheckpointError

logger = logging.getLogger("pimm")

LAST = "model_last"
BEST = "model_best"
_STEP = re.compile(r"step_(\d+)(\.pth)?")
_OURS = re.compile(r"(step_\d+|epoch_\d+|model_last|model_best)(\.pth)?|superseded|\..*\.tmp")


def state_file(path: Path) -> Path:
    return path / STATE_FILE if path.is_dir() else path


def verify_together(path: Path) -> None:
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


def complete(path: Path, content: Any, mesh: Any = None) -> Any:
    """`content`, a part of what `state_file(path)` holds, as it was before saving."""
    return decode(content, read_shards(path, content, mesh) if path.is_dir() else None)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _link_or_copy(source: Any, target: Any) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        with open(target, "rb") as file:
            os.fsync(file.fileno())


class CheckpointStore:
    """Only rank 0 may call the methods that change the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[tuple[int, Path]]:
        """The `step_<N>` checkpoints, newest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return sorted(((int(m[1]), self.folder / m[0]) for m in map(_STEP.fullmatch, names) if m), reverse=True)

    def named(self, name: str) -> Path | None:
        """The file or the sharded folder of that name."""
        return next((path for path in (self.folder / f"{name}.pth", self.folder / name) if path.exists()), None)

    def candidates(self) -> list[Path]:
        """What a resume may start from, best first. `model_last` counts where it is no mere alias of a step."""
        steps, last = self.steps(), self.named(LAST)
        paths = [path for _, path in steps]
        if last is None or any(_same(state_file(last), state_file(path)) for path in paths):
            return paths
        try:
            verify_file(state_file(last))
            step = read_file(state_file(last)).get("global_step", 0)
        except CheckpointError:
            return [last, *paths]
        return [*(path for at, path in steps if at >= step), last, *(path for at, path in steps if at < step)]

    def newest_intact(self) -> Path | None:
        """None where nothing was ever saved. All ranks call this together."""
        problems = []
        for path in comm.on_main(self.candidates):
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

    def scratch(self) -> Path:
        """Where a checkpoint is written before it gets its name."""
        return self.folder / ".saving.tmp"

    def publish(self, step: int | None, names: Iterable[str], keep_last: int) -> None:
        """Name the finished scratch checkpoint. Without a `step` it cannot be resumed from, and gets `names` alone.

        `names` come first: after a kill in between, the resumed run repeats this step and writes them again.
        """
        for name in (*names, *(() if step is None else (f"step_{step}", LAST))):
            self._alias(self.scratch(), name)
        remove(self.scratch())
        sync_folder(self.folder)
        for _, path in self.steps()[keep_last:]:
            self._discard(path)

    def _alias(self, source: Path, name: str) -> None:
        link, file, folder = self.folder / ".link.tmp", self.folder / f"{name}.pth", self.folder / name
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

    def rewind(self, step: int, resumed: Path) -> None:
        """Move aside what lies beyond the checkpoint `resumed`, which a later resume would otherwise prefer."""
        for path in self.folder.glob(".*.tmp"):
            remove(path)
        beyond = [path for at, path in self.steps() if at > step]
        for path in beyond:
            (self.folder / "superseded").mkdir(exist_ok=True)
            remove(self.folder / "superseded" / path.name)
            path.rename(self.folder / "superseded" / path.name)
            logger.info(f"Moved {path.name} to {self.folder / 'superseded'}.")
        last = self.named(LAST)
        is_stale = last is None or beyond or not _same(state_file(last), state_file(resumed))
        if is_stale and resumed.parent == self.folder and resumed.exists() and resumed != last:
            self._alias(resumed, LAST)
        elif beyond and last is not None and last != resumed:
            self._discard(last)

    def entries(self) -> list[Path]:
        """Everything here that a run wrote."""
        return [path for path in self.folder.iterdir() if _OURS.fullmatch(path.name)] if self.folder.is_dir() else []


def _same(first: Path, second: Path) -> bool:
    if not (first.exists() and second.exists()):
        return False
    return first.samefile(second) or (seal_of(first) is not None and seal_of(first) == seal_of(second))
