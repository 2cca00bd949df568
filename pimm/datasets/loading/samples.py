"""Loads samples by index, each under its own seed, and deals with those that fail."""

from collections.abc import Callable, Sequence
from typing import Any

from pimm.datasets import tally
from pimm.datasets.protocol import sample_name
from pimm.utils.errors import BadFileError, ConfigError, SampleError, format_error, raise_storage_error, user_frames
from pimm.utils.seeding import derive_seed, draws_random, seed_at, seed_host

BAD_SAMPLES = "bad_samples"
_loading: list[Any] = []  # The dataset and the index of the sample that this process is loading.


def now_loading() -> str:
    """A sentence that names the sample being loaded, or nothing. Another thread may ask."""
    return f"It is loading sample {sample_name(*sample)}." if (sample := tuple(_loading)) else ""


def report_bad_sample(name: str, error: Exception, allowed: int) -> None:
    """Count a failed load, or raise if none is allowed. The note's first line identifies the sample."""
    raise_storage_error(error)
    if isinstance(error, ConfigError):
        raise error
    if not allowed:
        raise SampleError(
            f"Sample {name} failed to load: {type(error).__name__}: {error}\n{user_frames(error)}"
            "To go on past such samples in training, set or raise data.max_bad_samples."
        ) from error
    tally.count(BAD_SAMPLES, note=f"Sample {name} failed to load.\n{format_error(error)}")


class SampleLoader:
    """`admit(index, sample)` may check or change each sample as it is loaded."""

    def __init__(self, dataset: Any, max_bad_samples: int = 0, admit: Callable[[int, Any], Any] | None = None) -> None:
        self.dataset = dataset
        self.max_bad_samples = max_bad_samples
        self.admit = admit

    def load(
        self, indices: Sequence[int], base: int, positions: Sequence[int], replace: bool = True
    ) -> tuple[list[int], list[Any]]:
        """The indices that were loaded, and their samples. A bad one is replaced or, without `replace`, left out."""
        loaded_indices = []
        samples = []
        is_seeded = draws_random(self.dataset) or self.admit is not None
        try:
            for index, position in zip(indices, positions, strict=True):
                if loaded := self._load(index, seed_at(base, position), replace, is_seeded):
                    loaded_indices.append(loaded[0])
                    samples.append(loaded[1])
        finally:
            _loading.clear()
        return loaded_indices, samples

    def _load(self, index: int, seed: int, replace: bool, is_seeded: bool) -> tuple[int, Any] | None:
        tried = {index}
        failed: set[str] = set()
        while True:
            _loading[:] = self.dataset, index
            if is_seeded:
                seed_host(seed)
            try:
                sample = self.dataset[index]
                return index, sample if self.admit is None else self.admit(index, sample)
            except Exception as error:
                name = f"file {error.file}" if isinstance(error, BadFileError) else sample_name(self.dataset, index)
                failed.add(name)
                has_spare = len(failed) <= self.max_bad_samples and len(tried) < len(self.dataset)
                report_bad_sample(name, error, has_spare)
            if not replace:
                return None
            while index in tried:
                seed = derive_seed(seed, "replacement")
                index = seed % len(self.dataset)
            tried.add(index)
