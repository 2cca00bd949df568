"""Loads samples by index, each under its own seed, and deals with those that fail.

Seeding the generators can cost more than a cheap sample does. So once a dataset has proved cheap and has left Python's
and NumPy's alone, and perhaps torch's, those are seeded per batch and checked afterwards. If one was used after all,
the batch is loaded again with every seed in place. The samples are the same either way.
"""

import random
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

from pimm.datasets import tally
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import derive_seed, seed_at, seed_host, seed_torch

BAD_SAMPLES = "bad_samples"
_TRIAL_SAMPLES = 64
_CHEAP_SECONDS = 100e-6
_PROBE = torch.zeros((), dtype=torch.float64, device="cpu")
_PROBE_VALUE = _PROBE.numpy()


def _next_draws() -> tuple[float, float, float]:
    _PROBE.uniform_()
    return random.random(), np.random.random(), float(_PROBE_VALUE)


def _first_draws(seed: int) -> tuple[float, float, float]:
    seed_host(seed)
    return _next_draws()


def report_bad_sample(name: str, error: Exception, allowed: int) -> None:
    """Count a failed load, or raise if none is allowed. The note's first line identifies the sample."""
    if isinstance(error, ConfigError):
        raise error
    if not allowed:
        raise SampleError(
            f"Sample {name} failed to load: {type(error).__name__}: {error}\n"
            "To go on past such samples in training, set data.max_bad_samples."
        ) from error
    tally.count(
        BAD_SAMPLES, note=f"Sample {name} failed to load.\n{''.join(traceback.format_exception(error)).rstrip()}"
    )


def sample_name(dataset: Any, index: Any) -> str:
    """The index, and the dataset's own name for it if it has one."""
    try:
        return f"{index} ({dataset.sample_id(index)})"
    except Exception:
        return str(index)


def _admitted(dataset: Any, admit: Callable[[int, Any], Any], index: int) -> Any:
    return admit(index, dataset[index])


class SampleLoader:
    """A dataset's `draws_random = True` turns the shortcut off. One that only peeks at the generators needs that."""

    def __init__(self, dataset: Any, max_bad_samples: int = 0, admit: Callable[[int, Any], Any] | None = None) -> None:
        self.dataset = dataset
        self._get = dataset.__getitem__ if admit is None else partial(_admitted, dataset, admit)
        self.max_bad_samples = max_bad_samples
        self._trial_left = -1 if getattr(dataset, "draws_random", None) else _TRIAL_SAMPLES
        self._trial_seconds = 0.0
        self._untouched: tuple[float, ...] | None = None
        self._uses_torch = False

    @property
    def is_cheap(self) -> bool:
        """Whether the shortcut is in use."""
        return self._untouched is not None

    def load(
        self, indices: Sequence[int], base: int, positions: Sequence[int], replace: bool = True
    ) -> tuple[list[int], list[Any]]:
        """The indices that were loaded, and their samples. A bad one is replaced or, without `replace`, left out."""
        if self._untouched is not None and (samples := self._load_unseeded(indices, base, positions)) is not None:
            return list(indices), samples
        loaded = [
            self._load_or_replace(index, seed_at(base, at), replace)
            for index, at in zip(indices, positions, strict=True)
        ]
        return [pair[0] for pair in loaded if pair], [pair[1] for pair in loaded if pair]

    def _load_unseeded(self, indices: Sequence[int], base: int, positions: Sequence[int]) -> list[Any] | None:
        counted = tally.collect()
        seed_host(0)
        get, samples = self._get, []
        try:
            if self._uses_torch:
                for index, position in zip(indices, positions, strict=True):
                    seed_torch(seed_at(base, position))
                    samples.append(get(index))
            else:
                samples = list(map(get, indices))
        except Exception:  # The careful way will meet it again, and report it.
            pass
        if _next_draws()[: 3 - self._uses_torch] != self._untouched:
            self._untouched = None
        complete = self._untouched is not None and len(samples) == len(indices)
        counted_now = tally.collect()
        for event in counted + counted_now * complete:
            tally.count(*event)
        return samples if complete else None

    def _load_or_replace(self, index: int, seed: int, replace: bool) -> tuple[int, Any] | None:
        tried = {index}
        while True:
            try:
                return index, self._load_seeded(index, seed)
            except Exception as error:
                has_spare = len(tried) <= self.max_bad_samples and len(tried) < len(self.dataset)
                report_bad_sample(sample_name(self.dataset, index), error, has_spare)
            if not replace:
                return None
            while index in tried:
                seed = derive_seed(seed, "replacement")
                index = seed % len(self.dataset)
            tried.add(index)

    def _load_seeded(self, index: int, seed: int) -> Any:
        seed_host(seed)
        if self._trial_left <= 0:
            return self._get(index)
        start = perf_counter()
        sample = self._get(index)
        self._trial_seconds += min(perf_counter() - start, 4 * _CHEAP_SECONDS)
        found, untouched = _next_draws(), _first_draws(seed)
        self._uses_torch |= found[2] != untouched[2]
        self._trial_left = self._trial_left - 1 if found[:2] == untouched[:2] else -1
        if self._trial_left == 0 and self._trial_seconds < _TRIAL_SAMPLES * _CHEAP_SECONDS:
            self._untouched = _first_draws(0)[: 3 - self._uses_torch]
        return sample
