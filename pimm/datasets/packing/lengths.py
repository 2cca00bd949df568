"""Measures every sample of an indexed dataset once, shared among the ranks, and caches the result.

A length that is random gets an upper bound: the longest of a few draws, times the widest ratio between two draws seen
in a probe of the dataset, and no more than the length before the transforms if those only ever shortened.
"""

import copy
import io
import logging
import math
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from pimm.datasets import tally
from pimm.datasets.collate import Collate
from pimm.datasets.packing.fingerprint import OpaqueError, fingerprint
from pimm.datasets.packing.formats import SampleFormat
from pimm.datasets.packing.settings import PackingSettings
from pimm.datasets.protocol import sample_name
from pimm.utils import comm
from pimm.utils.errors import ConfigError, SampleError, StorageError, raise_storage_error
from pimm.utils.fs.cache import cache_dir, carry, write_atomically
from pimm.utils.progress import track
from pimm.utils.seeding import derive_seed, preserved_rng, seed_host

logger = logging.getLogger("pimm")

FAILED = -1

_FORMAT_VERSION = 1
_PROBE_SAMPLES = 16
_PROBE_DRAWS = 6
_RANDOM_DRAWS = 4
_SECONDS_WORTH_WORKERS = 10
_MOST_WORKERS = 16
_PILE = 5


class Lengths(NamedTuple):
    """What measuring found.

    `first` is (samples, 2): the longest length seen of each sample or of its first part, and the bound on it, or
    `FAILED`. `further` is (parts, 2): the sample and the length of each further part of those that are split.
    """

    first: np.ndarray
    further: np.ndarray


def measure_lengths(dataset: Any, format: SampleFormat, max_bad_samples: float = math.inf) -> Lengths:
    """Raises `SampleError` if more than `max_bad_samples` fail to load. All ranks must call it."""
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


def find_bad_samples(dataset: Any, collate: Collate, max_bad_samples: float) -> np.ndarray:
    """The indices of the samples that fail to load, in data that is not packed. All ranks must call it."""
    format = SampleFormat(collate, PackingSettings(capacity=sys.maxsize))
    return np.flatnonzero(measure_lengths(dataset, format, max_bad_samples).first[:, 0] == FAILED)


def ceiling(seen: np.ndarray) -> int | None:
    """The greatest length, if samples pile up at it as they do under a crop. A random tail thins out instead."""
    sizes, counts = np.unique(seen, return_counts=True)
    runners_up = counts[-2] if len(counts) > 1 else 1
    return int(sizes[-1]) if counts[-1] >= _PILE * runners_up else None


class _Meter:
    """A dataset of lengths. Draws are seeded by the index alone, so one cache serves every run."""

    def __init__(self, dataset: Any, format: SampleFormat) -> None:
        self.dataset = dataset
        self.format = format
        self.probed = np.unique(np.linspace(0, len(dataset) - 1, _PROBE_SAMPLES, dtype=np.int64)).tolist()
        self.draws = 1
        self.growth = 1.0
        self.untransformed = None
        self.seconds_each = 0.0

    def calibrate(self) -> None:
        """Find out whether lengths are random, and by how much."""
        if not hasattr(self.dataset, "sample_length"):
            start = time.monotonic()
            draws = {index: self._draw(self.dataset, index, _PROBE_DRAWS) for index in self.probed}
            self.seconds_each = (time.monotonic() - start) / len(draws) / _PROBE_DRAWS
            draws = {index: lengths for index, lengths in draws.items() if lengths}
            if any(min(lengths) < max(lengths) for lengths in draws.values()):
                self.draws = _RANDOM_DRAWS
                self.growth = max(max(lengths) / max(min(lengths), 1) for lengths in draws.values())
                self.untransformed = self._without_transform(draws)
        if (margin := self.format.settings.length_margin) is not None:
            self.growth = 1 + margin
            self.untransformed = None

    def _without_transform(self, draws: dict[int, list[int]]) -> Any:
        """A copy of the dataset with no transform, if its lengths bound these `draws`."""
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

    def _part_lengths(self, dataset: Any, index: int, draw: int) -> list[int]:
        seed_host(derive_seed("length", index, draw))
        # The parts of a sample whose length is random could not be planned.
        may_split = self.format.can_split and self.draws == 1
        if hasattr(dataset, "sample_length"):
            length = int(dataset.sample_length(index))
            if not may_split or length <= self.format.settings.split_length:
                return [length]
        sample = self.format.prepare(dataset[index])
        return [self.format.length(part) for part in (self.format.parts(sample) if may_split else [sample])]

    def _draw_parts(self, dataset: Any, index: int, draws: int) -> list[list[int]]:
        """The lengths of the sample's parts in each draw. None at all if it fails to load."""
        try:
            return [self._part_lengths(dataset, index, draw) for draw in range(draws)]
        except ConfigError:
            raise
        except Exception as error:  # Reported by `check_failures`, and by the loader when it meets the sample.
            raise_storage_error(error)
            return []

    def _draw(self, dataset: Any, index: int, draws: int) -> list[int]:
        return [sum(parts) for parts in self._draw_parts(dataset, index, draws)]

    def _bound(self, index: int, seen: int) -> int:
        bound = math.ceil(seen * self.growth) + (self.growth > 1)
        before: list[int] = [] if self.untransformed is None else self._draw(self.untransformed, index, 1)
        if before and before[0] >= seen:
            return min(bound, before[0])
        return bound

    def measure(self, indices: Sequence[int]) -> Lengths:
        first = []
        further = []
        for index in indices:
            seen, *others = max(self._draw_parts(self.dataset, index, self.draws), default=[FAILED])
            first.append((seen, FAILED if seen == FAILED else self._bound(index, seen)))
            further += [(index, length) for length in others]
        return Lengths(np.array(first, dtype=np.int64), np.array(further, dtype=np.int64).reshape(-1, 2))

    def __getitem__(self, indices: Sequence[int]) -> Lengths | Exception:
        try:
            return self.measure(indices)
        except (ConfigError, StorageError) as error:  # Returned, so that it leaves a worker and reaches every rank.
            return error
        finally:
            tally.collect()

    def check_failures(self, lengths: Lengths, max_bad_samples: float) -> None:
        failed = np.flatnonzero(lengths.first[:, 0] == FAILED)
        if len(failed) <= min(max_bad_samples, len(lengths.first) - 1):
            return
        index = int(failed[0])
        cause = "It loads now, so try again."
        try:
            for draw in range(self.draws):
                self._part_lengths(self.dataset, index, draw)
        except ValueError as error:  # The sample's fault, which its message names.
            cause = "\n".join([str(error), *getattr(error, "__notes__", ())])
        except Exception:
            cause = traceback.format_exc()
        remedy = f"Mend it, or leave such samples out by raising data.max_bad_samples={max_bad_samples}."
        if len(failed) == len(lengths.first):
            remedy = "That leaves none to train or to validate on, so mend it."
        raise SampleError(
            f"{len(failed)} of {len(lengths.first)} samples failed to load. "
            f"The first is sample {sample_name(self.dataset, index)}.\n{cause}\n{remedy}"
        )


def _unchanged(value: Any) -> Any:
    return value


def _measure_all(meter: _Meter) -> Lengths:
    meter.calibrate()
    size = len(meter.dataset)
    rank = comm.get_rank()
    ranks = comm.get_world_size()
    share = range(size * rank // ranks, size * (rank + 1) // ranks)
    step = min(max(len(share) // 200, 1), 256)
    chunks = [share[start : start + step] for start in range(0, len(share), step)]
    workers = _workers(meter, len(share))
    loader: Any = DataLoader(meter, None, sampler=chunks, num_workers=workers, collate_fn=_unchanged)  # type: ignore[arg-type]
    results = []
    for result in track(loader, len(chunks), f"Measuring {size} samples"):
        results.append(result)
        if isinstance(result, Exception):
            break
    results = [result for of_rank in comm.all_gather(results) for result in of_rank]
    for result in results:
        if isinstance(result, Exception):
            raise result
    return Lengths(*(np.concatenate(column) for column in zip(*results, strict=True)))


def _workers(meter: _Meter, samples: int) -> int:
    if meter.format.settings.num_worker is not None:
        return meter.format.settings.num_worker
    if meter.seconds_each * meter.draws * samples <= _SECONDS_WORTH_WORKERS:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores // comm.get_local_size(), _MOST_WORKERS)


def _cache_path(dataset: Any, format: SampleFormat) -> Path | None:
    settings = format.settings
    if not settings.cache:
        return None
    splitting = (settings.split_length, settings.overflow) if format.can_split else ()
    try:
        key = fingerprint(dataset, len(dataset), format.collate, settings.length, settings.length_margin, *splitting)
    except OpaqueError as error:
        logger.info(f"Lengths are not cached: the dataset holds {error}. Give it a fingerprint() method to cache them.")
        return None
    path = cache_dir("lengths", f"{key}.v{_FORMAT_VERSION}.npz")
    carry(path)
    return path


def _read_cache(path: Path | None, meter: _Meter) -> Lengths | None:
    """The cached lengths, if they are whole and a few samples measured again agree with them."""
    if path is None or not path.is_file():
        return None
    try:
        with np.load(path) as archive:
            lengths = Lengths(archive["lengths"], archive.get("further", np.zeros((0, 2), dtype=np.int64)))
    except Exception:  # A damaged cache is only a missing one.
        return None
    if len(lengths.first) != len(meter.dataset):
        return None
    meter.calibrate()
    checked = meter.probed + np.flatnonzero(lengths.first[:, 0] == FAILED).tolist()
    if not np.array_equal(meter.measure(checked).first, lengths.first[checked]):
        return None
    logger.info(f"The samples' lengths come from {path}.")
    return lengths


def _write_cache(path: Path, lengths: Lengths) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, lengths=lengths.first, further=lengths.further)
    try:
        write_atomically(path, buffer.getvalue())
    except OSError as error:
        logger.warning(f"Lengths are not cached: {error}. Set PIMM_CACHE to a folder that can be written.")
