"""The `pimm` logger. Its lines go to the terminal and, once a run has a folder, to `train.log` too."""

import logging
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from pimm.utils.redaction import redact
from pimm.utils.terminal import bars

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ASCII_CONTROL = bytes(code for code in range(128) if _CONTROL.match(chr(code)))


def printable(text: str) -> str:
    """`text` without secrets, and with control characters spelt out so that they cannot drive a terminal."""
    if text.isascii() and len(data := text.encode()) == len(data.translate(None, _ASCII_CONTROL)):
        return redact(text)  # The same, several times faster.
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with its columns padded to one width each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def stamp(seconds: float) -> str:
    return time.strftime("[%Y-%m-%d %H:%M:%S]", time.localtime(seconds))


def show(line: str, is_warning: bool = False) -> None:
    """Print a line. A closed pipe must not end a run whose log is on disk."""
    stream = sys.stderr if is_warning else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    line = line.encode(encoding, "backslashreplace").decode(encoding)
    with suppress(OSError, ValueError):
        if not bars.print_above(line):
            stream.write(line + "\n")
            stream.flush()


class RunHandler(logging.Handler):
    """Prints lines until a run takes over by setting `route`. That run also gets the lines from its start-up."""

    def __init__(self) -> None:
        super().__init__()
        self.route: Callable[[str, bool], None] | None = None
        self.early: deque[str] = deque(maxlen=1000)
        self.started = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "route", None))

    def handle(self, record: logging.LogRecord) -> bool:
        # No lock is held here: the route waits for the writer thread, which may itself need to log.
        rank = int(os.environ.get("RANK", 0))
        is_warning = record.levelno >= logging.WARNING
        # Until training starts, all ranks have the same to say.
        if rank and record.levelno < (logging.WARNING if self.started else logging.ERROR):
            return False
        prefix = (f"[rank {rank}] " if rank else "") + (f"{record.levelname}: " if is_warning else "")
        line = f"{stamp(record.created)} {prefix}{printable(self.format(record))}"
        if self.route is not None:
            self.route(line, is_warning)
        else:
            self.early.append(line)
            show(line, is_warning)
        return True


handler = RunHandler()


def get_root_logger() -> logging.Logger:
    """The `pimm` logger, ready to write. A level that the user gave it is kept."""
    logger = logging.getLogger("pimm")
    logger.addHandler(handler)
    logger.disabled = False  # By default, `logging.config.dictConfig` turns off every logger that it does not name.
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger
