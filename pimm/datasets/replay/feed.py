"""`data.replay`: the trainer's steps, drawn from a cache that drains at the end of each pass."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.feed import Batching, IteratorFeed
from pimm.datasets.loading.workers import Reader
from pimm.datasets.protocol import has_state, is_stream
from pimm.datasets.replay.cache import Drawn, Fetched, ReplayCache, serve
from pimm.datasets.replay.settings import ReplaySettings
from pimm.datasets.replay.sources import IndexedSource, Source, StreamSource
from pimm.datasets.replay.storage import bytes_of
from pimm.datasets.tally import Event
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

_DRAIN_DRAWS = 1000


class ReplayFeed(IteratorFeed):
    """The feed of a run with replay.

    `batching` is that of the steps, after joining. Its packing plans for the smaller batches that are fetched.
    """

    def __init__(self, dataset: Any, batching: Batching, settings: ReplaySettings) -> None:
        super().__init__(dataset, batching)
        self.settings = settings
        self.copier = settings.copier()
        # Pinning would give each copy storage of its own, and no thread could keep its draws apart from the model's.
        workers = batching.workers._replace(processes=max(batching.workers.processes, 1), pin_memory=False)
        fetched_size = batching.batch_size // settings.concat_size
        fetching = replace(batching, batch_size=fetched_size, accumulation=1, workers=workers)
        source_type = StreamSource if is_stream(dataset) else IndexedSource
        self.source: Source = source_type(dataset, fetching, self.copier)
        self._entries_per_step = settings.concat_size * batching.accumulation
        # With buckets, how many of a step's entries can be drawn together depends on what the cache holds.
        has_short_steps = self.source.has_buckets and self._entries_per_step > 1
        self.is_bounded = self.copier.factor is not None and not has_short_steps
        if self.is_bounded and self.source.length is not None:
            self.steps_per_epoch = self._steps_per_pass(self.source.length) * batching.passes
        self._length = None if is_stream(dataset) else len(dataset)
        self._state: dict[str, Any] = {"epoch": 0, "start": None, "cache": None, "fresh": 0, "replayed": 0}
        self._cache: ReplayCache | None = None
        self._counted: list[Event] = []
        self._waited = 0.0
        self._next_start: Any = None  # The source's state at the start of the next pass.

    def _steps_per_pass(self, batches: int) -> int:
        entries = self.copier.total(batches) or 0
        if entries < self._entries_per_step:
            raise ConfigError(
                f"data.replay: a pass gives {entries} batches, and one step joins {self._entries_per_step}."
            )
        return entries // self._entries_per_step

    @property
    def pass_index(self) -> int:  # type: ignore[override]
        return self._state["epoch"]

    def begin_round(self, round_index: int) -> None:
        if self._is_dataset_exposed or self._reader is None:
            self.close()
            self.source.use(self._dataset)

    def end_round(self) -> None:
        if self.source.seek(self._state["start"]):
            self.close()

    def overrun(self) -> None:
        raise ConfigError("data.train runs on past its __len__. Remove that method, and set max_iter.")

    def read_pass(self) -> Iterator[Step]:
        if self._cache is None:
            self._cache = self._open()
        return iter(partial(self._next_step, self._cache), None)

    def _open(self) -> ReplayCache:
        saved = self._state["cache"]
        if self._reader is None:
            bookmarks = saved["marks"] if saved else [(0, None)]
            bookmarks = [(number, position or self._state["start"]) for number, position in bookmarks]
            self._reader = self.source.open(self.pass_index, bookmarks)
        # With buckets, all ranks draw alike, so that a global batch has one shape.
        rank = 0 if self.source.has_buckets else self.batching.ranks.rank
        seed = derive_seed(self.batching.seed, "replay draws", rank, self.pass_index)
        batches = iter(partial(self._fetch, self._reader), None)
        cache = ReplayCache(batches, self.settings.cache_size, self.settings.max_bytes, seed, saved, self._weigh)
        if saved:
            if cache.is_draining:
                self._fetch(self._reader)  # The end of the pass, which the reader gives again.
            self._counted.clear()  # Counted when they were first fetched.
        self._state["cache"] = None
        return cache

    def _weigh(self, copies: list[Any]) -> int:
        """With buckets, the largest of the ranks' sizes, so that their caches fill alike."""
        nbytes = bytes_of(copies)
        return -self.batching.ranks.fewest(-nbytes) if self.source.has_buckets else nbytes

    def _fetch(self, reader: Reader) -> Fetched | None:
        """The next batch, or None at the end of the pass."""
        started = perf_counter()
        try:
            fetched = next(reader)
        except SampleError as error:
            raise SampleError(f"data.replay: fetching from the source failed. {error}") from error
        except RuntimeError as error:
            raise RuntimeError(f"data.replay: {error}") from error
        self._waited += perf_counter() - started
        self._counted += fetched.info.events
        if fetched.info.ends_pass:
            self._next_start = fetched.after
            return None
        return fetched

    def _draw_groups(self, cache: ReplayCache) -> list[list[Drawn]]:
        """The entries of each micro-batch of a step. There are none at the end of a pass."""
        size = self.settings.concat_size
        if self.source.has_buckets:
            entries = cache.draw(self._entries_per_step)
            return [entries[start : start + size] for start in range(0, len(entries), size)]
        groups = [cache.draw(size) for _ in range(self.batching.accumulation)]
        if len(groups[-1]) < size:
            self._count_dropped(sum(map(len, groups)))
            return []
        return groups

    def _next_step(self, cache: ReplayCache) -> Step | None:
        self._waited = 0.0
        groups = self._draw_groups(cache)
        if not groups:
            return None
        entries = [entry for group in groups for entry in group]
        fresh = sum(entry.is_fresh for entry in entries)
        self._state["fresh"] += fresh
        self._state["replayed"] += len(entries) - fresh
        metrics = {
            "replay/fresh_batches": self._state["fresh"],
            "replay/replayed_batches": self._state["replayed"],
            "replay/cache_fill": (len(cache.slots) + len(groups[-1])) / cache.size,
            "replay/wait_time": self._waited,
        }
        micro_batches = [_micro_batch(group, joins=self.settings.concat_size > 1) for group in groups]
        step = Step(micro_batches, sum(batch.samples for batch in micro_batches), self._counted, metrics)
        step.weight = sum(entry.source.info.weight for entry in entries) / self._entries_per_step
        self._counted = []
        return step

    def _count_dropped(self, entries: int) -> None:
        if entries:
            self._counted.append(("dropped_replays", entries, None))

    def end_pass(self, unused: Iterator[Step]) -> None:
        cache = self._cache
        assert cache is not None
        if (step := next(unused, None)) is not None:
            self._counted += step.events
            self._count_dropped(len(step.micro_batches) * self.settings.concat_size + self._drain(cache))
        self.events += self._counted
        self._counted = []
        self._cache = None
        self._state["epoch"] += 1
        self._state["start"] = self._next_start if cache.is_draining else None
        if not cache.is_draining:  # No end in sight.
            self.close()

    def _drain(self, cache: ReplayCache) -> int:
        """Draw what this rank has left of the pass, and count it. An endless source is given up on."""
        limit = _DRAIN_DRAWS + self._state["fresh"] + self._state["replayed"]
        drained = 0
        while drained < limit and cache.draw(1):
            drained += 1
        return drained

    def __iter__(self) -> Iterator[Any]:
        """The micro-batches of this rank's first pass, which leaves the trainer's position alone."""
        with closing(ReplayFeed(self._dataset, replace(self.batching, passes=1), self.settings)) as twin:
            yield from (batch.data for step in twin.steps(0, 0) for batch in step.micro_batches)

    def state_dict(self) -> dict[str, Any]:
        if self._cache is None:
            return dict(self._state)
        return self._state | {"cache": self._cache.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._state = dict(state)
        self.source.seek(state["start"])
        if state["cache"] and is_stream(self._dataset) and not has_state(self._dataset):
            logger.info("data.train has no state_dict, so it is fast-forwarded to refill the replay cache.")

    def signature(self) -> dict[str, Any]:
        settings = self.settings
        return self.batching.signature() | {
            "dataset_length": self._length,
            "data_ranks": self.batching.ranks.size,
            "batch_size": self.batching.batch_size,
            "replay_cache_size": settings.cache_size,
            "replay_concat_size": settings.concat_size,
            "replay_max_bytes": settings.max_bytes,
            "replay_copies": self.copier.factor,
            **self.source.signature(),
        }

    def describe(self) -> str:
        fetching = self.source.batching
        unit = "packs" if fetching.packing else "samples"
        times = "an unknown number of" if self.copier.factor is None else f"{self.copier.factor:g}"
        text = (
            f"batches of {fetching.batch_size} {unit}, each replayed {times} times from a cache of "
            f"{self.settings.cache_size}, with {fetching.workers.processes} worker(s) a rank"
        )
        if self.steps_per_epoch is None:
            return text
        return f"{text}; {self.steps_per_epoch // fetching.passes} steps an epoch"

    def remedy(self, slowdown: float) -> str:
        factor = self.copier.factor
        more = f"{slowdown:.1f} times as many copies" if factor is None else f"{factor * slowdown:.1f} copies a batch"
        return f"Raise num_worker, or have data.replay.augment make {more}."

    def close(self) -> None:
        self._state = self.state_dict()
        self._cache = None
        super().close()


def _micro_batch(group: list[Drawn], joins: bool) -> MicroBatch:
    """The entries as one micro-batch. Fillers are left out, unless there is nothing else."""
    entries = [entry for entry in group if entry.source.info.samples] or group[:1]
    ids = [sample_id for entry in entries for sample_id in entry.source.info.ids]
    return MicroBatch(serve(entries, joins), ids, sum(entry.source.info.samples for entry in entries))
