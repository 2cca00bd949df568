"""The checkpoints that wait on a local disk to be uploaded, and outlast a job that fails or is killed meanwhile."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pimm.checkpoint.files import read_file
from pimm.checkpoint.remote_store import Listed, RemoteStore
from pimm.checkpoint.sharded import STATE_FILE
from pimm.utils.fs import remote, remove, write_atomically

logger = logging.getLogger("pimm")

_NOTE = ".unsent.json"
_NOTE_VERSION = 1


def write_note(staging: Path, entry: Listed, keep_last: int) -> None:
    """Say that this rank's files of the checkpoint are whole, and how it is to be listed."""
    note = {"format_version": _NOTE_VERSION, "entry": asdict(entry), "keep_last": keep_last}
    write_atomically(staging / f"{entry.file}{_NOTE}", json.dumps(note).encode())


def discard(staging: Path, file: str) -> None:
    with suppress(OSError):
        remove(staging / f"{file}{_NOTE}")
        remove(staging / file)


def find(job: Path) -> list[Path]:
    """The files and folders that the ranks of a job have left on this machine, oldest first."""
    notes = sorted(job.glob(f".rank*/*{_NOTE}"), key=lambda note: note.stat().st_mtime_ns)
    return [note.with_name(note.name.removesuffix(_NOTE)) for note in notes]


def send(store: RemoteStore, path: Path) -> None:
    """Upload a checkpoint's file, or those in its folder."""

    def send_file(file: Path) -> None:
        remote.upload(file, str(store.folder / file.relative_to(path.parent)))

    list(remote.concurrently(send_file, path.iterdir() if path.is_dir() else [path]))


def publish(store: RemoteStore, paths: Iterable[Path], run_id: str | None) -> bool:
    """List those sent that take the run of `run_id` further. Returns whether none is still needed."""
    is_settled = True
    for path in {path.name: path for path in paths}.values():
        note = json.loads(path.with_name(f"{path.name}{_NOTE}").read_bytes())
        entry = Listed(**note["entry"])
        if entry.run_id != run_id or not _is_whole(store, path):
            logger.warning(f"{path} belongs to another run, or lacks the files of other machines. It stays there.")
            is_settled = False
        elif store.is_news(entry):
            store.publish(entry, note["keep_last"])
            logger.info(f"Uploaded {entry.file}, which an earlier job could not.")
    return is_settled


def _is_whole(store: RemoteStore, path: Path) -> bool:
    if not path.is_dir():
        return True
    folder = store.folder / path.name
    present = {file.name for file in folder.iterdir()}
    return STATE_FILE in present and present >= read_file(folder / STATE_FILE)["files"].keys()
