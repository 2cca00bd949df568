"""The copy of the user's modules in a run's `code/` folder, by which the run outlasts changes to its project."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, write_atomically
from pimm.utils.fs.cache import cache_dir
from pimm.utils.importing import is_installed
from pimm.utils.redaction import redact

FOLDER = "code"

#: The digest of each file, by its path within a folder of modules.
Digests = dict[str, str]


def imported_files(import_dirs: Sequence[str]) -> dict[str, bytes]:
    """The source of each module that this process has imported from one of these folders, without secrets."""
    files = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] == "pimm":
            continue
        stem = name.replace(".", "/")
        relative = f"{stem}/__init__.py" if file.endswith("__init__.py") else f"{stem}.py"
        is_users = any(file == f"{folder}/{relative}" for folder in import_dirs) and not is_installed(Path(file))
        if is_users and Path(file).is_file():
            files[relative] = _without_secrets(Path(file).read_bytes())
    return files


def digests_of(files: Mapping[str, bytes]) -> Digests:
    return {name: hashlib.sha256(source).hexdigest() for name, source in sorted(files.items())}


def write_copy(run: Path, files: Mapping[str, bytes]) -> None:
    for name, source in files.items():
        write_atomically(run / FOLDER / name, source)


def changed_files(digests: Digests, import_dirs: Sequence[str]) -> list[str]:
    """The modules that are gone from the project, or are no longer what the run imported."""
    changed = []
    for name, digest in digests.items():
        paths = [path for folder in import_dirs if (path := Path(folder, name)).is_file()]
        if digest not in (hashlib.sha256(_without_secrets(path.read_bytes())).hexdigest() for path in paths):
            changed.append(name)
    return changed


def restored_copy(run: AnyPath, digests: Digests) -> Path:
    """A local folder that holds the recorded files and no others, each checked against its digest."""
    folder = cache_dir("code-v1", hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16])
    for name, digest in digests.items():
        stored = run / FOLDER / name
        source = stored.read_bytes() if stored.is_file() else b""
        if hashlib.sha256(source).hexdigest() != digest or ".." in PurePosixPath(name).parts or name.startswith("/"):
            raise ConfigError(f"{stored} is missing or was edited, and the project's {name} has changed too.")
        write_atomically(folder / name, source)
    return folder


def _without_secrets(source: bytes) -> bytes:
    return redact(source.decode("utf-8", "surrogateescape")).encode("utf-8", "surrogateescape")
