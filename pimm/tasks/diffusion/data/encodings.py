"""Keeps what a model's frozen encoders make of captions and clips, one file each, in the cache folder.

A file's name is a digest of all that its content depends on: the encoder's weights, settings and code, and the input.
So after any change the old file is not found, and a new one is made.
"""

import hashlib
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from pimm.datasets import tally
from pimm.datasets.packing.fingerprint import fingerprint
from pimm.tasks.diffusion.models.encoders import FrozenEncoders
from pimm.utils import comm
from pimm.utils.errors import BadFileError, ConfigError
from pimm.utils.fs import write_atomically
from pimm.utils.fs.cache import cache_dir
from pimm.utils.progress import track

logger = logging.getLogger("pimm")

_VERSION = 2
_CHECKSUM = "crc32"
_digests: WeakKeyDictionary[FrozenEncoders, dict[str, str]] = WeakKeyDictionary()  # Hashing an encoder takes seconds.

#: From a sample's index to its key, or to the encoder's input.
Lookup = Callable[[int], Any]


class EncodingCache:
    """The encodings of one `kind`, "text" or "latents", by a model's `encoders`.

    It keeps no reference to them, so it can go to a loader's worker.
    """

    def __init__(self, encoders: FrozenEncoders, kind: str) -> None:
        digests = _digests.setdefault(encoders, {})
        if kind not in digests:
            digests[kind] = fingerprint(encoders.identity(kind))
        self.kind = kind
        self.folder = cache_dir("encodings", f"{kind}-v{_VERSION}-{digests[kind]}")

    def _path(self, key: object) -> Path:
        digest = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        return self.folder / digest[:2] / f"{digest}.safetensors"

    def has(self, key: object) -> bool:
        """Whether the entry is there, and as long as its header says."""
        try:
            with safe_open(self._path(key), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def read(self, key: object, name: str) -> dict[str, Tensor]:
        """The entry, for the sample `name`. A damaged one is removed, so that the next job makes it again."""
        path = self._path(key)
        with suppress(FileNotFoundError, SafetensorError):
            tensors = load(path.read_bytes())
            if _CHECKSUM in tensors and tensors.pop(_CHECKSUM).item() == _checksum(tensors):
                return dict(sorted(tensors.items()))  # safetensors gives them in any order.
        path.unlink(missing_ok=True)
        raise ConfigError(
            f"The cache has no {self.kind} for {name}. Its file or the cache has changed since this job started, "
            "or a transform changes the prompt. Start the job again, or remove the dataset's `cache`."
        )

    def fill(self, encoders: FrozenEncoders, size: int, key_of: Lookup, input_of: Lookup) -> None:
        """Encode those of `size` samples that are missing or damaged. All ranks call this together, and share the work.

        Each is encoded alone, so that its bits do not depend on which others were missing.
        """
        with encoders.borrowing(self.kind):
            share = range(comm.get_rank(), size, comm.get_world_size())
            written = list(self._encode_missing(encoders, share, key_of, input_of))
            if comm.get_world_size() > 1:  # Ranks on other machines may have another cache folder.
                comm.synchronize()
                written += self._encode_missing(encoders, range(size), key_of, input_of)
        if written:
            logger.info(f"Cached {self.kind}: {len(written)} new files, {sum(written) / 1e6:.3g} MB, in {self.folder}")

    def _encode_missing(
        self, encoders: FrozenEncoders, indices: range, key_of: Lookup, input_of: Lookup
    ) -> Iterator[int]:
        """Yields the bytes written for each sample."""
        for index in track(indices, len(indices), f"Caching {self.kind}"):
            try:
                key = key_of(index)
                if self.has(key):
                    continue
                value = input_of(index)
            except BadFileError:  # It fails again when it is loaded, where it counts as a bad sample.
                continue
            for _, _, note in tally.collect():
                logger.warning(note)
            yield self._write(key, self._encode(encoders, value))

    def _encode(self, encoders: FrozenEncoders, value: Any) -> Mapping[str, Tensor]:
        if self.kind == "text":
            return encoders.text([value])
        latents, given = encoders.encode(value[None])
        return {"latents": latents, **given}

    def _write(self, key: object, batch: Mapping[str, Tensor]) -> int:
        tensors = {
            name: tensor[0].to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in batch.items()
        }
        data = save(tensors | {_CHECKSUM: torch.tensor(_checksum(tensors))})
        try:
            write_atomically(self._path(key), data)
        except OSError as error:
            raise ConfigError(f"cannot write to {self.folder}: {error}. Set PIMM_CACHE to another folder.") from None
        return len(data)


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
