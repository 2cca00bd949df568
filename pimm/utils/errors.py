"""The errors that pimm raises on purpose, and the wording that they share."""

import difflib
import os
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType


class ConfigError(ValueError):
    """The command or the config is wrong. The command line prints the message alone and exits with 2."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read."""


class StorageError(RuntimeError):
    """Object storage failed, after its library's retries. It says nothing about the file that was being read."""


class SampleError(RuntimeError):
    """A sample failed to load."""


class BadFileError(ValueError):
    """A file that gives several samples cannot be read. It counts as one bad sample, however often it fails."""

    def __init__(self, message: str, file: str = "") -> None:
        super().__init__(message)
        self.file = file


class NonFiniteError(FloatingPointError):
    """A loss or a gradient is NaN or infinite."""


class NoUpdateError(RuntimeError):
    """A run came to its end, and every step was skipped."""


def raise_storage_error(error: BaseException) -> None:
    """Raise the `StorageError` behind `error`, if there is one. Call this before blaming a file's content."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, StorageError):
            raise cause
        cause = cause.__cause__ or cause.__context__


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name most like `name`, ignoring case, if any is alike enough."""
    by_lower = {str(option).lower(): str(option) for option in known}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """` Did you mean 'x'?`, or nothing."""
    match = closest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def some(items: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
    """`a, b, c and 5 more`."""
    listed = separator.join(items[:limit])
    return f"{listed} and {len(items) - limit} more" if len(items) > limit else listed


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


def format_error(error: BaseException) -> str:
    """The traceback, with the error's notes on Python 3.10 too."""
    text = "".join(traceback.format_exception(error)).rstrip()
    return "\n".join([text, *(note for note in getattr(error, "__notes__", ()) if note not in text)])


def user_frames(error: BaseException) -> str:
    """The part of the traceback that lies in the user's own code, and not in pimm or an installed library."""
    libraries = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    folders = tuple(os.path.realpath(folder) + os.sep for folder in libraries)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if os.path.isfile(frame.filename) and not os.path.realpath(frame.filename).startswith(folders)
    ]
    return "".join(traceback.format_list(frames))


def is_expected(error: BaseException) -> bool:
    """Whether pimm raised it on purpose, so that its message says all, and a traceback would add nothing."""
    return isinstance(
        error, ConfigError | CheckpointError | StorageError | SampleError | NonFiniteError | NoUpdateError
    )


def short_message(error: BaseException) -> str:
    """The error's message, with its notes."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of pimm's extras provides, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ConfigError(f'{error.name} is not installed. In a clone of pimm, run: pip install ".[{extra}]"') from None
