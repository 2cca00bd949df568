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
        self.source, self.format = source, format
        self.packs_per_step, self.max_bad_samples = packs_per_step, max_bad_samples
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
        saved, self._restored = self._restored, None
        window, done = (saved["window"], saved["done"]) if saved else (0, 0)
        before = start = self.source.state_dict()  # Where the previous window began, and where this one does.
        samples, carried = self.source.read(epoch), []
        if saved and window:
            with _uncounted():
                carried = [item for item in self._read(samples, window - 1)[0] if item.place in saved["carried"]]
            start = self.source.state_dict()
        while True:
            with _uncounted() if done else nullcontext():
                items, has_ended = self._read(samples, window)
            places = [item.place for item in carried]
            packs, carried = self._pack(carried + items, epoch, window, has_ended)
            if packs and epoch == window == done == 0 and comm.is_main_process():
                self._describe(packs)
            for number, pack in enumerate(packs[done:], done + 1):
                self._state = dict(version=_FORMAT_VERSION, source=before, window=window, carried=places, done=number)
                yield [item.name for item in pack], [item.sample for item in pack]
            if has_ended:
                self._state = None
                return
            window, done, before, start = window + 1, 0, start, self.source.state_dict()

    def _describe(self, packs: list[list[_Item]]) -> None:
        capacity, lengths = self.format.settings.capacity, [item.length for pack in packs for item in pack]
        fill, samples = sum(lengths) / len(packs) / capacity, len(lengths) / len(packs) * self.packs_per_step
        logger.info(
            f"Packing: the stream's first {len(packs)} packs of {capacity} are {fill:.1%} full. "
            f"batch_size counts packs, so a step holds about {samples:.1f} samples."
        )

    def _read(self, samples: Iterator[tuple[Any, Any]], window: int) -> tuple[list[_Item], bool]:
        """The next window's samples that fit, and whether the stream ended within it."""
        settings, items, place = self.format.settings, [], -1
        for place, (name, sample) in enumerate(islice(samples, settings.buffer_size)):
            key = sample.get("__key__") if isinstance(sample, Mapping) else getattr(sample, "__key__", None)
            name = key or name
            if self._unusable >= _MOST_UNUSABLE:  # An endless stream of them would never give a step.
                raise SampleError(
                    f"The {self._unusable} samples before sample {name} were all damaged, or too long for "
                    f"data.packing.capacity={settings.capacity}."
                )
            self._unusable += 1
            try:
                sample = self.format.fit(self.format.prepare(sample), name, settings.capacity)
            except Exception as error:
                report_bad_sample(str(name), error, self.max_bad_samples > 0)
                continue
            if sample is not None:
                self._unusable = 0
                items.append(_Item(window, place, name, sample, self.format.length(sample)))
        return items, place + 1 < settings.buffer_size

    def _pack(
        self, items: list[_Item], epoch: int, window: int, is_last: bool
    ) -> tuple[list[list[_Item]], list[_Item]]:
        """The packs to hand out, shuffled, and the samples to carry over."""
        settings = self.format.settings
        packs = greedy_knapsack([item.length for item in items], items, settings.capacity, settings.tolerance)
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
