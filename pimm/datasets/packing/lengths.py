"""Measures every sample of an indexed dataset once, shared among the ranks, and caches the result.

A length that is random gets an upper bound: the longest of a few draws, times the widest ratio between two draws seen
in a probe of the dataset, and no more than the length before the transforms if those only ever shortened.
"""

import copy
import io
import logging
import math
import os
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pimm.datasets import tally
from pimm.datasets.packing.fingerprint import OpaqueError, fingerprint
from pimm.datasets.packing.formats import SampleFormat
from pimm.datasets.protocol import sample_name
from pimm.utils import comm
from pimm.utils.errors import ConfigError, SampleError, StorageError, raise_storage_error
from pimm.utils.fs.cache import cache_dir, carry, write_atomically
from pimm.utils.progress import track
from pimm.utils.seeding import derive_seed, preserved_rng, seed_host

logger = logging.getLogger("pimm")

FAILED = -1
_FORMAT_VERSION = 1
_PROBE_SAMPLES, _PROBE_DRAWS, _DRAWS = 16, 6, 4
_SECONDS_WORTH_WORKERS = 10
_PILE = 5


def measure_lengths(dataset: Any, format: SampleFormat, max_bad_samples: float = math.inf) -> np.ndarray:
    """(samples, 2): the longest length seen and the bound on it, or `FAILED`. All ranks must call it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with preserved_rng():
            path = comm.on_main(_cache_path, dataset, format)
            meter = _Meter(dataset, format)
            lengths = comm.on_main(_read_cache, path, meter)
            if lengths is None:
                lengths = _measure_all(meter)
                if path is not None and comm.is_main_process():
                    _write_cache(path, lengths)
            comm.on_main(meter.check_failures, lengths, max_bad_samples)
            return lengths
    finally:
        torch.set_num_threads(threads)
        tally.collect()  # Training will count these samples when it meets them.


def ceiling(seen: np.ndarray) -> int | None:
    """The greatest length, if samples pile up at it as they do under a crop. A random tail thins out instead."""
    sizes, counts = np.unique(seen, return_counts=True)
    return int(sizes[-1]) if counts[-1] >= _PILE * (counts[-2] if len(counts) > 1 else 1) else None


class _Meter:
    """A dataset of lengths. Draws are seeded by the index alone, so one cache serves every run."""

    def __init__(self, dataset: Any, format: SampleFormat) -> None:
        self.dataset, self.format = dataset, format
        self.probed = np.unique(np.linspace(0, len(dataset) - 1, _PROBE_SAMPLES, dtype=np.int64)).tolist()
        self.draws, self.growth, self.untransformed, self.seconds_each = 1, 1.0, None, 0.0

    def calibrate(self) -> None:
        """Find out whether lengths are random, and by how much."""
        if not hasattr(self.dataset, "sample_length"):
            start = time.monotonic()
            draws = {index: self._draw(self.dataset, index, _PROBE_DRAWS) for index in self.probed}
            self.seconds_each = (time.monotonic() - start) / len(draws) / _PROBE_DRAWS
            draws = {index: lengths for index, lengths in draws.items() if lengths}
            if any(min(lengths) < max(lengths) for lengths in draws.values()):
                self.draws = _DRAWS
                self.growth = max(max(lengths) / max(min(lengths), 1) for lengths in draws.values())
                self.untransformed = self._without_transform(draws)
        if (margin := self.format.settings.length_margin) is not None:
            self.growth, self.untransformed = 1 + margin, None

    def _without_transform(self, draws: dict[int, list[int]]) -> Any:
        if not callable(getattr(self.dataset, "transform", None)):
            return None
        try:
            plain = copy.copy(self.dataset)
            plain.transform = _unchanged
            before = {index: self._draw(plain, index, 2) for index in draws}
        except Exception as error:  # Without its transform a sample need not be measurable. The bound is then looser.
            raise_storage_error(error)
            return None
        is_bound = all(len(set(before[index])) == 1 and before[index][0] >= max(draws[index]) for index in draws)
        return plain if is_bound else None

    def _length(self, dataset: Any, index: int, draw: int) -> int:
        seed_host(derive_seed("length", index, draw))
        if hasattr(dataset, "sample_length"):
            return int(dataset.sample_length(index))
        return self.format.length(self.format.prepare(dataset[index]))

    def _draw(self, dataset: Any, index: int, draws: int) -> list[int]:
        try:
            return [self._length(dataset, index, draw) for draw in range(draws)]
        except ConfigError:
            raise
        except Exception as error:  # Reported by `check_failures`, and by the loader when it meets the sample.
            raise_storage_error(error)
            return []

    def measure(self, index: int) -> tuple[int, int]:
        seen = max(self._draw(self.dataset, index, self.draws), default=FAILED)
        if seen == FAILED:
            return FAILED, FAILED
        bound = math.ceil(seen * self.growth) + (self.growth > 1)
        before: list[int] = [] if self.untransformed is None else self._draw(self.untransformed, index, 1)
        return seen, min(bound, before[0]) if before and before[0] >= seen else bound

    def __getitem__(self, indices: Sequence[int]) -> np.ndarray | Exception:
        try:
            return np.array([self.measure(index) for index in indices], dtype=np.int64)
        except (ConfigError, StorageError) as error:  # Returned, so that it leaves a worker and reaches every rank.
            return error
        finally:
            tally.collect()

    def check_failures(self, lengths: np.ndarray, max_bad_samples: float) -> None:
        failed = np.flatnonzero(lengths[:, 0] == FAILED)
        if len(failed) <= min(max_bad_samples, len(lengths) - 1):
            return
        index, cause = int(failed[0]), "It loads now, so try again."
        try:
            for draw in range(self.draws):
                self._length(self.dataset, index, draw)
        except Exception:
            cause = traceback.format_exc()
        raise SampleError(
            f"{len(failed)} of {len(lengths)} samples failed to load, with data.max_bad_samples={max_bad_samples}. "
            f"The first is {sample_name(self.dataset, index)}.\n{cause}"
        )


def _unchanged(value: Any) -> Any:
    return value


def _measure_all(meter: _Meter) -> np.ndarray:
    meter.calibrate()
    size, rank, ranks = len(meter.dataset), comm.get_rank(), comm.get_world_size()
    share = range(size * rank // ranks, size * (rank + 1) // ranks)
    workers = meter.format.settings.num_worker
    if workers is None:
        is_slow = meter.seconds_each * meter.draws * len(share) > _SECONDS_WORTH_WORKERS
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(cores // comm.get_local_size(), 16) if is_slow else 0
    step = min(max(len(share) // 200, 1), 256)
    chunks = [share[start : start + step] for start in range(0, len(share), step)]
    loader: Any = DataLoader(meter, None, sampler=chunks, num_workers=workers, collate_fn=_unchanged)  # type: ignore[arg-type]
    parts: list[Any] = []
    for part in track(loader, len(chunks), f"Measuring {size} samples for packing"):
        parts.append(part)
        if isinstance(part, Exception):
            break
    parts = [part for own in comm.all_gather(parts) for part in own]
    if error := next((part for part in parts if isinstance(part, Exception)), None):
        raise error
    return np.concatenate(parts)


def _cache_path(dataset: Any, format: SampleFormat) -> Path | None:
    settings = format.settings
    if not settings.cache:
        return None
    try:
        key = fingerprint(dataset, len(dataset), format.collate, settings.length, settings.length_margin)
    except OpaqueError as error:
        logger.info(f"Lengths are not cached: the dataset holds {error}. Give it a fingerprint() method to cache them.")
        return None
    carry(path := cache_dir("lengths", f"{key}.v{_FORMAT_VERSION}.npz"))
    return path


def _read_cache(path: Path | None, meter: _Meter) -> np.ndarray | None:
    """The cached lengths, if they are whole and a few samples measured again agree with them."""
    if path is None or not path.is_file():
        return None
    try:
        with np.load(path) as archive:
            lengths = archive["lengths"]
    except Exception:  # A damaged cache is only a missing one.
        return None
    meter.calibrate()
    checked = meter.probed + np.flatnonzero(lengths[:, 0] == FAILED).tolist()
    if len(lengths) != len(meter.dataset) or any(meter.measure(i) != tuple(lengths[i]) for i in checked):
        return None
    logger.info(f"Lengths for packing come from {path}.")
    return lengths


def _write_cache(path: Path, lengths: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, lengths=lengths)
    try:
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        logger.warning(f"Lengths are not cached: {error}. Set PIMM_CACHE to a folder that can be written.")
