"""Writes and reads one checkpoint file.

It is a `torch.save` archive whose zip comment holds the CRC-32 of all that precedes it. `torch.load` checks nothing.
"""

import errno
import os
import pickle
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from pimm.checkpoint.format import check_version
from pimm.utils.errors import CheckpointError, ConfigError, raise_storage_error
from pimm.utils.fs import AnyPath, open_file
from pimm.utils.pickles import numpy_globals
from pimm.utils.torch_compat import safe_globals

_CHECKSUM_PREFIX = b"pimm-crc32:"
_COMMENT_SIZE = len(_CHECKSUM_PREFIX) + 8


def checksum(file: BinaryIO, size: int) -> int:
    """The CRC-32 of the first `size` bytes."""
    file.seek(0)
    crc = 0
    while size > 0 and (chunk := file.read(min(size, 2**22))):
        crc = zlib.crc32(chunk, crc)
        size = size - len(chunk)
    return crc


def write_file(path: Path, content: Any) -> None:
    """Write and make durable. The caller renames it into place."""
    with open(path, "w+b") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind an error about its archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.seek(-2, os.SEEK_END)  # The archive ends with the length of its comment.
        file.write(struct.pack("<H", _COMMENT_SIZE))
        crc = checksum(file, file.tell())
        file.write(_CHECKSUM_PREFIX + b"%08x" % crc)
        file.flush()
        os.fsync(file.fileno())


def stored_checksum(path: AnyPath) -> bytes | None:
    """The checksum that the file claims, which also tells two checkpoints apart. None if it has none."""
    try:
        with open_file(path) as file:
            file.seek(-_COMMENT_SIZE, os.SEEK_END)
            tail = file.read()
    except OSError:
        return None
    return tail.removeprefix(_CHECKSUM_PREFIX) if tail.startswith(_CHECKSUM_PREFIX) else None


def verify_file(path: AnyPath) -> None:
    """Raise `CheckpointError` if the file is damaged. One that pimm did not write is judged by its zip CRCs."""
    try:
        with open_file(path) as file:
            size = file.seek(0, os.SEEK_END)
            if size == 0:
                raise ValueError("it is empty")
            if (stored := stored_checksum(path)) is not None:
                if b"%08x" % checksum(file, size - _COMMENT_SIZE) != stored:
                    raise ValueError("its checksum does not match")
                return
            file.seek(0)
            if file.read(1) == b"\x80":
                return  # torch's format from before zip archives, which has no checksum.
            with zipfile.ZipFile(file) as archive:
                if any(member.CRC for member in archive.infolist()) and archive.testzip() is not None:
                    raise ValueError("its checksum does not match")
    except Exception as error:
        raise_storage_error(error)
        reason = "it is cut short, or is no checkpoint" if isinstance(error, zipfile.BadZipFile) else error
        raise CheckpointError(f"{path} is damaged: {reason}.") from None


def read_file(path: AnyPath, allow_pickle: bool = False, mmap: bool = False) -> Any:
    """The file's content, on the CPU. Nothing in it runs unless `allow_pickle` says so. `mmap` reads no tensor yet."""
    mmap = mmap and isinstance(path, Path)
    try:
        with safe_globals(numpy_globals()), open_file(path) as file:
            content = torch.load(str(path) if mmap else file, "cpu", weights_only=not allow_pickle, mmap=mmap)
    except Exception as error:
        raise_storage_error(error)
        needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if needed is None:
            raise CheckpointError(f"{path} cannot be read: {type(error).__name__}: {str(error)[:300]}") from error
        raise ConfigError(
            f"{path} holds a pickled object ({needed[1]}), and loading it could run code. "
            "If you trust the file, set allow_pickle=True."
        ) from None
    check_version(content, path)
    return content


def sync_folder(folder: Path) -> None:
    """Make the folder's entries durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have no such call.
            raise
    finally:
        os.close(descriptor)
