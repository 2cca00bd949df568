"""Keeps what a model's frozen encoders make of captions and clips, one file each, in the cache folder.

A file's name is a digest of all that its content depends on: the encoder's weights, settings and code, and the input.
So after any change the old file is not found, and a new one is made.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load, save
from torch import Tensor

from pimm.datasets import tally
from pimm.datasets.packing.fingerprint import fingerprint
from pimm.utils import comm
from pimm.utils.errors import ConfigError, raise_storage_error
from pimm.utils.fs.cache import cache_dir, write_atomically
from pimm.utils.progress import track

logger = logging.getLogger("pimm")

_VERSION = 1
_digests: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()  # Hashing a text encoder takes seconds.


class EncodingCache:
    """The encodings of one `kind`, "text" or "latents", by a model's `encoders` (see `FrozenEncoders`).

    It keeps no reference to them, so it can go to a loader's worker.
    """

    def __init__(self, encoders: Any, kind: str) -> None:
        digests = _digests.setdefault(encoders, {})
        if kind not in digests:
            digests[kind] = fingerprint(encoders.identity(kind))
        self.kind, self.folder = kind, cache_dir("encodings", f"{kind}-v{_VERSION}-{digests[kind]}")

    def _path(self, key: Any) -> Path:
        digest = hashlib.blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        return self.folder / digest[:2] / f"{digest}.safetensors"

    def read(self, key: Any, name: str) -> dict[str, Tensor]:
        try:
            return load(self._path(key).read_bytes())
        except FileNotFoundError:
            raise ConfigError(
                f"The cache has no {self.kind} for {name}. Its file or the cache has changed since this job started, "
                "or a transform changes the prompt. Start the job again, or remove the dataset's `cache`."
            ) from None

    def has(self, key: Any) -> bool:
        return self._path(key).exists()

    def fill(self, encoders: Any, size: int, key_of: Callable[[int], Any], input_of: Callable[[int], Any]) -> None:
        """Encode those of `size` samples that are missing. All ranks call this together, and share the work.

        Each is encoded alone, so that its bits do not depend on which others were missing.
        """
        with encoders.borrowing(self.kind):
            share = range(comm.get_rank(), size, comm.get_world_size())
            sizes = list(self._encode(encoders, share, key_of, input_of))
            if comm.get_world_size() > 1:  # Ranks on other machines may have another cache folder.
                comm.synchronize()
                sizes += list(self._encode(encoders, range(size), key_of, input_of))
        if sizes:
            logger.info(f"Cached {self.kind}: {len(sizes)} new files, {sum(sizes) / 1e6:.3g} MB, in {self.folder}")

    def _encode(
        self, encoders: Any, indices: range, key_of: Callable[[int], Any], input_of: Callable[[int], Any]
    ) -> Iterator[int]:
        """Yields the bytes written for each sample."""
        for index in track(indices, len(indices), f"Caching {self.kind}"):
            try:
                if (path := self._path(key_of(index))).exists():
                    continue
                value = input_of(index)
            except (OSError, ValueError) as error:  # It fails again when it is loaded, where it counts as a bad sample.
                raise_storage_error(error)
                continue
            for _, _, note in tally.collect():
                logger.warning(note)
            batch = encoders.text([value]) if self.kind == "text" else {"latents": encoders.latents(value[None])}
            data = save({name: _row(tensor) for name, tensor in batch.items()})
            try:
                write_atomically(path, data, replace=False)
            except OSError as error:
                raise ConfigError(
                    f"cannot write to {self.folder}: {error}. Set PIMM_CACHE to another folder."
                ) from None
            yield len(data)


def _row(batch: Tensor) -> Tensor:
    return batch[0].to("cpu", memory_format=torch.contiguous_format, copy=True)
