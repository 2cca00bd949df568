"""What pimm's processes agree on: the signals that stop a run, and that none outlives its parent."""

import ctypes
import os
import platform
import shlex
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pimm.utils.redaction import redact_command

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def exit_with_parent(parent: int) -> None:
    """End this process within a moment of the death of the process `parent`, which may be dead already."""
    nearest = os.getppid()  # Another, if a fork server stands in between.

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while os.getppid() == nearest and (nearest == parent or process.status() != psutil.STATUS_ZOMBIE):
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="pimm-parent", daemon=True).start()


def as_typed(program: str) -> str:
    """The shortest way to type the program at this path."""
    path = Path(program)
    if shutil.which(path.name) == program:
        return path.name
    return os.path.relpath(path) if path.is_absolute() and path.parent.parent.is_relative_to(Path.cwd()) else program


def own_command() -> list[str]:
    """How this process was started, without secrets."""
    words = sys.orig_argv[1:]
    is_script = bool(words) and Path(words[0]).name == "pimm" and Path(words[0]).is_file()
    return redact_command([as_typed(words[0]), *words[1:]] if is_script else [as_typed(sys.executable), *words])


def inspect_command(run: object, step: int) -> str:
    """The command that shows the samples of a run's step."""
    return shlex.join(["pimm", "inspect", str(run), "--step", str(step)])


def release_free_memory() -> None:
    """Give the system back what this process has freed. glibc keeps the gaps in its heap, and reuses few of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
