"""A shuffle that keeps reads local, and blends sources by weight.

Each source is read in blocks of consecutive samples, the blocks in random order. A window takes its share of every
source's next samples and is shuffled, so it touches few stretches of the shards. Any position is computed directly.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from pimm.datasets.loading.order import permutation, permute
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed


def blend_draws(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Each source's draws in a pass: in proportion to `weights`, and as few as bring every weighted sample once."""
    if len(weights) != len(sizes) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ConfigError(f"weights={list(weights)} must be {len(sizes)} numbers, none negative and not all 0.")
    pairs = list(zip(sizes, weights, strict=True))
    if empty := [place for place, (size, weight) in enumerate(pairs) if weight and not size]:
        raise ConfigError(f"source {empty[0]} of the blend has a weight but no samples. Remove it.")
    scale = max(size / weight for size, weight in pairs if weight)
    return [round(scale * weight) for weight in weights]


class LocalOrder:
    """An `Order` over sources laid end to end. Source s has `sizes[s]` samples, and is drawn `draws[s]` times a pass.

    Every pass holds the same samples. Where draws are no multiple of the size, the extra ones are evenly spread.
    """

    def __init__(self, sizes: Sequence[int], draws: Sequence[int], seed: int, block: int, window: int) -> None:
        self.sizes = list(sizes)
        self.draws = list(draws)
        self.seed = seed
        self.block = block
        self.windows = max(-(-sum(draws) // window), 1)
        self._held = (-1, 0, np.empty(0, dtype=np.int64))

    def __len__(self) -> int:
        return sum(self.draws)

    def slots(self, epoch: int, start: int, stop: int) -> list[int]:
        slots: list[int] = []
        stop = min(stop, len(self))
        while start < stop:
            held_epoch, first, indices = self._held
            if held_epoch != epoch or not first <= start < first + len(indices):
                window = bisect_right(range(self.windows), start, key=self._start_of) - 1
                first = self._start_of(window)
                indices = self._window(epoch, window)
                self._held = (epoch, first, indices)
            slots += indices[start - first : stop - first].tolist()
            start = first + len(indices)
        return slots

    def _start_of(self, window: int) -> int:
        return sum(draws * window // self.windows for draws in self.draws)

    def _window(self, epoch: int, window: int) -> np.ndarray:
        parts = []
        offset = 0
        for source, (size, draws) in enumerate(zip(self.sizes, self.draws, strict=True)):
            turns = np.arange(draws * window // self.windows, draws * (window + 1) // self.windows)
            if len(turns):
                seed = derive_seed(self.seed, "blocks", epoch, source)
                parts.append(offset + self._samples(turns, size, draws, seed))
            offset += size
        indices = np.concatenate(parts)
        return indices[permutation(len(indices), derive_seed(self.seed, "window", epoch, window))]

    def _samples(self, turns: np.ndarray, size: int, draws: int, seed: int) -> np.ndarray:
        """The samples that one source gives at these turns. It is read whole before any sample comes again."""
        laps, places = np.divmod(turns, size)
        samples = np.empty_like(turns)
        for lap in np.unique(laps).tolist():
            count = min(size, draws - lap * size)
            samples[laps == lap] = self._shuffle(places[laps == lap], count, derive_seed(seed, lap)) * size // count
        return samples

    def _shuffle(self, places: np.ndarray, count: int, seed: int) -> np.ndarray:
        blocks, within = np.divmod(places, self.block)
        whole = blocks < count // self.block
        moving, inverse = np.unique(blocks[whole], return_inverse=True)
        blocks[whole] = permute(moving, count // self.block, seed)[inverse]
        # The turn moves the edges of the blocks from pass to pass, and with them the short block at the end.
        return (blocks * self.block + within + seed % count) % count
