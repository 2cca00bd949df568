"""The folder that a command writes its results to. A file there is replaced only if pimm made it from the same input.

Each result has a receipt under `.pimm/`, which says what it was made from and what it looked like when written.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pimm.utils.errors import ConfigError
from pimm.utils.fs import PathLike, absolute, file_stamp, replacing, write_atomically

_RECEIPTS = ".pimm"
_RECEIPT_VERSION = 1
_PAGE_TITLE = re.compile(rb"\| pimm (report|inspect)</title>")
_PAGE_HEAD_BYTES = 2**16


class OutputFolder:
    """A folder of results. Several ranks may write to it at once, each its own names.

    `recipe` identifies the weights and the settings that make the results. With `overwrite`, any file but the input
    itself may be replaced.
    """

    def __init__(self, folder: Path, recipe: str = "", overwrite: bool = False) -> None:
        self.folder = folder
        self.recipe = recipe
        self.overwrite = overwrite

    def is_finished(self, name: str | Path, source: PathLike) -> bool:
        """Whether `name` is there already, made by this recipe from `source` as it is now."""
        receipt = self._receipt_of(name)
        return receipt is not None and receipt["made_from"] == self._made_from(source) and not self.overwrite

    def check(self, name: str | Path, source: PathLike) -> None:
        """Raise `ConfigError` unless the result of `source` may be written as `name`."""
        path = self.folder / name
        if not path.exists():
            return
        if os.path.exists(absolute(source)) and path.samefile(absolute(source)):
            raise ConfigError(f"--output {self.folder} would replace {source} itself. Name another folder.")
        receipt = self._receipt_of(name)
        is_earlier_result = receipt is not None and receipt["made_from"]["source"] == absolute(source)
        if not is_earlier_result and not self.overwrite:
            raise ConfigError(
                f"{path} exists, and is not pimm's result for {source}. Name another --output, or pass --overwrite."
            )

    @contextmanager
    def writing(self, name: str | Path, source: PathLike) -> Iterator[Path]:
        """A path to write one file to, which becomes `name` when the block ends well."""
        self.check(name, source)
        with replacing(self.folder / name) as partial:
            yield partial
            # Both the old file and the new one have a receipt, so a kill before the renaming disowns neither.
            receipts = [{"file": _appearance(partial), "made_from": self._made_from(source)}]
            if earlier := self._receipt_of(name):
                receipts.append(earlier)
            content = {"format_version": _RECEIPT_VERSION, "receipts": receipts}
            write_atomically(self._receipt_path(name), json.dumps(content).encode())

    def _made_from(self, source: PathLike) -> dict[str, str]:
        return {"source": absolute(source), "stamp": str(file_stamp(source)), "recipe": self.recipe}

    def _receipt_path(self, name: str | Path) -> Path:
        return self.folder / _RECEIPTS / f"{name}.json"

    def _receipt_of(self, name: str | Path) -> dict[str, Any] | None:
        """The receipt of the file that is there now. None if pimm did not write it, or it has been edited since."""
        try:
            receipts = json.loads(self._receipt_path(name).read_bytes())["receipts"]
            appearance = _appearance(self.folder / name)
        except (OSError, ValueError):
            return None
        return next((receipt for receipt in receipts if receipt["file"] == appearance), None)


def check_page(path: Path, overwrite: bool) -> None:
    """Raise `ConfigError` unless an HTML page may be written to `path`."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ConfigError(f"--output {str(path)!r} must name a file that ends in .html.")
    if path.exists() and not overwrite:
        with open(path, "rb") as file:
            if not _PAGE_TITLE.search(file.read(_PAGE_HEAD_BYTES)):
                raise ConfigError(
                    f"{path} exists, and is no page of pimm's. Name another --output, or pass --overwrite."
                )


def write_page(path: Path, page: str) -> int:
    """Write an HTML page, and return its size in bytes."""
    data = page.encode()
    try:
        write_atomically(path, data)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}. Name another file with --output.") from None
    return len(data)


def _appearance(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
