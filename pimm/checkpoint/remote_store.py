"""The `model/` folder of a run in object storage.

Each checkpoint is uploaded once, under a name that is never used again, and `manifest.json` says which one is
`model_last`, `model_best` and so on. It is replaced in one request, after all files are there, so what it lists is
whole. What it does not list is the remains of an upload that was cut off.
"""

import json
import logging
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pimm.checkpoint.store import BEST, LAST, OUR_NAMES, Checkpoints, CheckpointStore, Found, look_at
from pimm.utils.errors import CheckpointError, ConfigError
from pimm.utils.fs import AnyPath, RemotePath, remote

logger = logging.getLogger("pimm")

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
_UPLOADED = re.compile(r"step_(\d+)\.[0-9a-f]{8}(\.pth)?")


def open_store(folder: AnyPath) -> "CheckpointStore | RemoteStore":
    return RemoteStore(folder) if isinstance(folder, RemotePath) else CheckpointStore(folder)


def unique_name(step: int, is_sharded: bool) -> str:
    return f"step_{step}.{secrets.token_hex(4)}" + ("" if is_sharded else ".pth")


@dataclass
class Listed:
    """A checkpoint in the manifest. Weights alone have no `position`. One that is superseded is kept, and not used."""

    file: str
    names: list[str]
    position: Sequence[Any] | None = None
    run_id: str | None = None
    saved_as: list[str] = field(default_factory=list)
    is_superseded: bool = False


class RemoteStore(Checkpoints):
    """Only rank 0 of the job that holds the run's lease may call the methods that change the folder."""

    folder: RemotePath

    def _read(self) -> list[Listed]:
        path = self.folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            if (version := manifest["format_version"]) <= MANIFEST_VERSION:
                return [Listed(**entry) for entry in manifest["checkpoints"]]
        except FileNotFoundError:
            return self._copied_in()
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"{path} is damaged: {error!r}. Continue a checkpoint beside it in another save_path, "
                "with weight=... resume=True."
            ) from None
        raise ConfigError(f"{path} has format_version {version}, which needs a later pimm. Upgrade it.")

    def _copied_in(self) -> list[Listed]:
        """The checkpoints of a folder that was copied here: a local run's, or a bucket's without its manifest."""
        listed = []
        uploaded = []
        for path in self.folder.iterdir():
            if OUR_NAMES.fullmatch(path.name):
                listed.append(_listed(path, [path.stem]))
            elif match := _UPLOADED.fullmatch(path.name):
                uploaded.append((int(match[1]), path))
        for step, path in sorted(uploaded):
            entry = _listed(path, [])
            listed.append(entry)
            if entry.position is None:  # Weights alone are saved only as the best.
                _give_names(listed, entry, [BEST])
            elif not entry.is_superseded:
                _give_names(listed, entry, [f"step_{step}", LAST, *entry.saved_as])
        for entry in listed:
            entry.is_superseded |= not entry.names
        return listed

    def _write(self, listed: list[Listed]) -> None:
        """Replace the manifest, and then delete what has lost its last name."""
        kept = [entry for entry in listed if entry.names or entry.is_superseded]
        manifest = {"format_version": MANIFEST_VERSION, "checkpoints": list(map(asdict, kept))}
        remote.write(str(self.folder / MANIFEST), json.dumps(manifest, indent=2).encode())
        self._delete({entry.file for entry in listed} - {entry.file for entry in kept})

    def _delete(self, names: set[str]) -> None:
        files = [entry.url for entry in self.folder.entries(recursive=True)] if names else []
        doomed = [url for url in files if url.removeprefix(f"{self.folder}/").partition("/")[0] in names]
        list(remote.concurrently(remote.delete, doomed))

    def _current(self) -> list[Listed]:
        return [entry for entry in self._read() if not entry.is_superseded]

    def named(self, name: str) -> RemotePath | None:
        return next((self.folder / entry.file for entry in self._current() if name in entry.names), None)

    def names(self) -> list[str]:
        return [name for entry in self._current() for name in entry.names]

    def entries(self) -> list[RemotePath]:
        return [self.folder / entry.file for entry in self._current()]

    def _search(self) -> list[Found]:
        entries = [entry for entry in reversed(self._current()) if entry.position]
        found = [Found(_position(entry), self.folder / entry.file, entry.run_id) for entry in entries]
        return sorted(found, key=lambda checkpoint: checkpoint.position, reverse=True)

    def is_news(self, entry: Listed) -> bool:
        """Whether the checkpoint lies beyond all that are listed."""
        is_listed = any(other.file == entry.file for other in self._read())
        if is_listed or entry.position is None:
            return not is_listed
        return all(found.position < _position(entry) for found in self._search())

    def candidates(self, record: Mapping[str, Any] | None = None, initial: Any = None) -> list[AnyPath]:
        return [found.path for found in self._search()]

    def publish(self, new: Listed, keep_last: int) -> None:
        """List a checkpoint whose files are all here. It takes its `names` from those that had them."""
        listed = [*self._read(), new]
        _give_names(listed, new, new.names)
        current = [entry for entry in listed if not entry.is_superseded]
        holders = {name: entry for entry in current for name in entry.names if name.startswith("step_")}
        newest_first = sorted(holders, key=lambda name: int(name.removeprefix("step_")), reverse=True)
        for name in newest_first[keep_last:]:
            holders[name].names.remove(name)
        self._write(listed)

    def rewind(self, resumed: AnyPath) -> bool:
        """As `CheckpointStore.rewind`."""
        listed = self._read()
        kept = next((entry for entry in listed if self.folder / entry.file == resumed and entry.position), None)
        if kept is None:
            here = look_at(resumed) or Found((0, 0, False), resumed)
        else:
            here = Found(_position(kept), resumed, kept.run_id)
        others = [entry for entry in listed if entry.position and not entry.is_superseded and entry is not kept]
        in_the_way = [entry for entry in others if entry.run_id != here.run_id or _position(entry) > here.position]
        _supersede(in_the_way)
        if kept is not None:
            if kept.is_superseded:
                kept.names = []
                kept.is_superseded = False
            _give_names(listed, kept, [f"step_{here.position[0]}", LAST, *kept.saved_as])
        self._write(listed)
        return bool(in_the_way)

    def clear(self, deletes: bool) -> None:
        """Make way for a new run: delete the checkpoints that pimm uploaded, or else keep them as superseded."""
        listed = self._read()
        for entry in (entry for entry in listed if not entry.is_superseded):
            if deletes and _UPLOADED.fullmatch(entry.file):
                entry.names = []
            else:
                _supersede([entry])
        self._write(listed)

    def remove_remains(self) -> None:
        """Delete what earlier jobs began to upload and never listed. Without a manifest, that cannot be told."""
        present = {path.name for path in self.folder.iterdir()}
        if MANIFEST in present:
            self._delete(set(filter(_UPLOADED.fullmatch, present)) - {entry.file for entry in self._read()})


def _listed(path: RemotePath, names: list[str]) -> Listed:
    """The entry of a file that no manifest lists. One that cannot be read is kept, and not used."""
    found = look_at(path)
    if found is None:
        return Listed(path.name, names)
    is_unreadable = math.isinf(found.position[0])
    position = (0, 0, False) if is_unreadable else found.position
    return Listed(path.name, names, position, found.run_id, list(found.names), is_unreadable)


def _position(entry: Listed) -> tuple[float, int, bool]:
    step, rounds, is_closed = entry.position or (0, 0, False)
    return step, rounds, is_closed


def _give_names(listed: list[Listed], taker: Listed, names: Sequence[str]) -> None:
    for entry in listed:
        if entry is not taker and not entry.is_superseded:
            entry.names = [name for name in entry.names if name not in names]
    taker.names = list(dict.fromkeys([*taker.names, *names]))


def _supersede(entries: list[Listed]) -> None:
    for entry in entries:
        entry.is_superseded = True
        logger.info(f"{entry.file} ({', '.join(entry.names)}) is superseded. It stays in the folder.")
