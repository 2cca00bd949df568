"""The base of the datasets that read files of samples, and a weighted blend of datasets."""

import errno
import operator
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from pimm.datasets.builder import COLLATES, DATASETS
from pimm.datasets.compose import Compose
from pimm.datasets.protocol import CompositeDataset
from pimm.datasets.sources.decoding import image_sizes_only
from pimm.datasets.sources.local_order import LocalOrder, blend_draws
from pimm.utils.errors import ConfigError, StorageError


class DamagedSampleError(ValueError):
    """A sample cannot be read. The message names its file, and its key or line."""


def unreadable(place: str, error: BaseException) -> Exception:
    """What to raise when reading the sample at `place` has failed. The machine's limits are no fault of the sample."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ConfigError):
            return ConfigError(str(cause))
        if isinstance(cause, StorageError):
            return StorageError(str(cause))
        if getattr(cause, "errno", None) in (errno.EMFILE, errno.ENFILE):
            return ConfigError(f"No file descriptor is left to read {place} with. Raise the limit with `ulimit -n`.")
        cause = cause.__cause__
    return DamagedSampleError(f"{place}: {error}")


class Source:
    """An indexed dataset: `read`, then `transform`, then `encoder`, which is also its collate.

    It consists of parts (shards, files, datasets), whose sizes a subclass passes to `set_parts`.
    """

    def __init__(self, encoder: Any = None, transform: Any = None) -> None:
        if isinstance(encoder, Mapping):
            encoder = COLLATES.build(encoder, {"type": "MultiModalTaskEncoder"})
        if encoder is not None and not hasattr(encoder, "prepare"):
            raise ConfigError(f"encoder={encoder!r} must be dict(type='MultiModalTaskEncoder', tokenizer=..., ...).")
        self.encoder = self.collate_fn = encoder
        self.transform = Compose(transform)
        self.starts = [0]

    def set_parts(self, sizes: Sequence[int]) -> None:
        self.starts = list(accumulate(sizes, initial=0))

    def locate(self, index: int) -> tuple[int, int]:
        """The part that holds a sample, and the sample's place in it."""
        size = self.starts[-1]
        if not -size <= index < size:
            raise IndexError(f"Index {index} is outside a dataset of {size} samples.")
        index = int(index) % size
        part = bisect_right(self.starts, index) - 1
        return part, index - self.starts[part]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        sample = self.transform(self.read(index))
        return sample if self.encoder is None else self.encoder.prepare(sample)

    @property
    def sample_length(self) -> Callable[[int], int]:
        """Measures a sample for packing without decoding its images. Absent where a transform may change them."""
        if getattr(self.encoder, "joint_processor", None) is None or _has_transform(self):
            raise AttributeError("sample_length")
        return self._length_from_headers

    def _length_from_headers(self, index: int) -> int:
        try:
            with image_sizes_only():
                return self.encoder.sample_length(self[index])
        except (AttributeError, TypeError, DamagedSampleError):  # The user's own code may need the pixels.
            return self.encoder.sample_length(self[index])

    def preview(self, index: int) -> Any:
        """Some processors cut images into flat patches, which only their own model can lay out."""
        return self.read(index)

    def read(self, index: int) -> Any:
        """The raw sample."""
        raise NotImplementedError(f"{type(self).__name__} must define read.")


def _has_transform(dataset: Any) -> bool:
    if not isinstance(dataset, Source) or getattr(dataset.transform, "transforms", True):
        return True
    return any(map(_has_transform, getattr(dataset, "datasets", ())))


class BlockShuffled(Source):
    """Shuffles runs of `shuffle_block` consecutive samples, and then the samples of each `shuffle_window`."""

    def __init__(
        self, encoder: Any = None, transform: Any = None, shuffle_block: int = 64, shuffle_window: int = 8192
    ) -> None:
        super().__init__(encoder, transform)
        if shuffle_block < 1 or shuffle_window < 1:
            raise ConfigError(f"shuffle_block={shuffle_block} and shuffle_window={shuffle_window} must be at least 1.")
        self.shuffle_block = shuffle_block
        self.shuffle_window = shuffle_window

    def blend(self) -> tuple[list[int], list[int]]:
        """The sizes of the sources that the samples belong to, in order, and how often a pass draws from each."""
        return [len(self)], [len(self)]

    def make_order(self, seed: int) -> LocalOrder:
        return LocalOrder(*self.blend(), seed, self.shuffle_block, self.shuffle_window)


@DATASETS.register_module()
class WeightedBlend(BlockShuffled, CompositeDataset):
    """Several datasets, drawn from in proportion. By index, as in validation, they come one after another.

    It also takes `encoder`, `transform`, `shuffle_block` and `shuffle_window`, as `WebDatasetShards` does.

    Args:
        datasets: A list of `dict(type=..., ...)`, each without an encoder.
        weights: Their shares of the draws. An epoch lasts until every weighted sample has come at least once.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], **options: Any) -> None:
        BlockShuffled.__init__(self, **options)
        CompositeDataset.__init__(self, datasets)
        if any(operator.ne(*dataset.blend()) for dataset in self.datasets if hasattr(dataset, "blend")):
            raise ConfigError("one of the datasets is a blend, whose weights would be lost. List its sources here.")
        if any(getattr(dataset, "encoder", None) is not None for dataset in self.datasets):
            raise ConfigError("one of the datasets has an encoder. A batch needs one for all: give it to the blend.")
        self.collate_fn = self.encoder or self.collate_fn
        self.draws = blend_draws(self.sizes, weights)

    def blend(self) -> tuple[list[int], list[int]]:
        return self.sizes, self.draws

    def read(self, index: int) -> Any:
        return CompositeDataset.__getitem__(self, index)

    def __len__(self) -> int:
        return CompositeDataset.__len__(self)
