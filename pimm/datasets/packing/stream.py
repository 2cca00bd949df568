"""Packs a stream from a bounded buffer, and resumes it exactly without saving any sample.

The stream is read in windows of `buffer_size` samples. Each window is packed with what the one before left over: the
samples of its emptiest pack. No sample waits for more than one window, so the state is the source's position at the
start of the previous window, and a resume reads at most two windows again.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

from pimm.datasets import tally
from pimm.datasets.loading.batches import Stream
from pimm.datasets.loading.order import permutation
from pimm.datasets.loading.samples import report_bad_sample
from pimm.datasets.packing.formats import SampleFormat
from pimm.datasets.packing.packer import greedy_knapsack
from pimm.utils import comm
from pimm.utils.errors import CheckpointError, SampleError
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

_FORMAT_VERSION = 1
_MOST_UNUSABLE = 10_000


class _Item(NamedTuple):
    """A sample or a part of one. `place` tells it from all others in its window."""

    window: int
    place: int
    name: Any
    sample: Any
    length: int


class PackedStream:
    """A `Stream` of (ids, samples), one pair for each pack of `source`."""

    def __init__(
        self,
        source: Stream,
        format: SampleFormat,
        seed: int,
        packs_per_step: int = 1,
        max_bad_samples: float = 0,
        rank: int = 0,
    ) -> None:
        self.source = source
        self.format = format
        self.packs_per_step = packs_per_step
        self.max_bad_samples = max_bad_samples
        self.seed = derive_seed(seed, "stream packs", rank)
        self._state: dict[str, Any] | None = None  # None between passes.
        self._restored: dict[str, Any] | None = None
        self._unusable = 0

    def state_dict(self) -> dict[str, Any]:
        return self._state or {"version": _FORMAT_VERSION, "source": self.source.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _FORMAT_VERSION:
            raise CheckpointError(f"The packed stream's state has version {state.get('version')}. Upgrade pimm.")
        self.source.load_state_dict(state["source"])
        self._state = self._restored = state if "window" in state else None

    def read(self, epoch: int) -> Iterator[tuple[list[Any], list[Any]]]:
        saved = self._restored or {"window": 0, "done": 0}
        self._restored = None
        window = saved["window"]
        done = saved["done"]  # The packs of this window that have been handed out.
        previous_start = start = self.source.state_dict()
        samples = self.source.read(epoch)
        carried = []
        if window:
            with _uncounted():
                previous_items, _ = self._read(samples, window - 1)
            carried = [item for item in previous_items if item.place in saved["carried"]]
            start = self.source.state_dict()
        while True:
            with _uncounted() if done else nullcontext():
                items, has_ended = self._read(samples, window)
            position = dict(source=previous_start, window=window, carried=[item.place for item in carried])
            packs, carried = self._pack(carried + items, epoch, window, has_ended)
            if packs and epoch == window == done == 0 and comm.is_main_process():
                self._describe(packs)
            for number, pack in enumerate(packs[done:], done + 1):
                self._state = dict(version=_FORMAT_VERSION, **position, done=number)
                yield [item.name for item in pack], [item.sample for item in pack]
            if has_ended:
                self._state = None
                return
            window += 1
            done = 0
            previous_start = start
            start = self.source.state_dict()

    def _describe(self, packs: list[list[_Item]]) -> None:
        capacity = self.format.capacity
        lengths = [item.length for pack in packs for item in pack]
        fill = sum(lengths) / len(packs) / capacity
        samples = len(lengths) / len(packs) * self.packs_per_step
        logger.info(
            f"Packing: the stream's first {len(packs)} packs of {capacity} are {fill:.1%} full. "
            f"batch_size counts packs, so a step holds about {samples:.1f} samples."
        )

    def _read(self, samples: Iterator[tuple[Any, Any]], window: int) -> tuple[list[_Item], bool]:
        """The next window's samples that fit, and whether the stream ended within it."""
        buffer_size = self.format.settings.buffer_size
        items = []
        count = 0
        for place, (name, sample) in enumerate(islice(samples, buffer_size)):
            count += 1
            key = sample.get("__key__") if isinstance(sample, Mapping) else getattr(sample, "__key__", None)
            for number, part in enumerate(self._usable_parts(key or name, sample)):
                items.append(_Item(window, place + number * buffer_size, key or name, part, self.format.length(part)))
        return items, count < buffer_size

    def _usable_parts(self, name: object, sample: Any) -> list[Any]:
        capacity = self.format.capacity
        if self._unusable >= _MOST_UNUSABLE:  # An endless stream of them would never give a step.
            raise SampleError(
                f"The {self._unusable} samples before sample {name} were all damaged, or too long for "
                f"data.packing.capacity={capacity}."
            )
        try:
            fitted = [self.format.fit(part, name, capacity) for part in self.format.parts(self.format.prepare(sample))]
        except Exception as error:
            report_bad_sample(str(name), error, self.max_bad_samples > 0)
            fitted = []
        parts = [part for part in fitted if part is not None]
        self._unusable = 0 if parts else self._unusable + 1
        return parts

    def _pack(
        self, items: list[_Item], epoch: int, window: int, is_last: bool
    ) -> tuple[list[list[_Item]], list[_Item]]:
        """The packs to hand out, shuffled, and the samples to carry over."""
        lengths = [item.length for item in items]
        packs = greedy_knapsack(lengths, items, self.format.capacity, self.format.settings.tolerance)
        fresh = [number for number, pack in enumerate(packs) if all(item.window == window for item in pack)]
        carried = []
        if fresh and not is_last:
            carried = packs.pop(min(fresh, key=lambda number: sum(item.length for item in packs[number])))
        order = permutation(len(packs), derive_seed(self.seed, epoch, window))
        return [packs[number] for number in order], carried


@contextmanager
def _uncounted() -> Iterator[None]:
    """For reading again what was counted before the checkpoint."""
    earlier = tally.collect()
    yield
    tally.collect()
    for event in earlier:
        tally.count(*event)
