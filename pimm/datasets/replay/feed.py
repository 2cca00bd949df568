"""`data.replay`: the trainer's steps, drawn from a cache that drains at the end of each pass."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.feed import Batching, IteratorFeed
from pimm.datasets.protocol import has_state, is_stream
from pimm.datasets.replay.cache import Drawn, Fetched, ReplayCache, serve
from pimm.datasets.replay.settings import ReplaySettings
from pimm.datasets.replay.sources import IndexedSource, Source, StreamSource
from pimm.datasets.tally import Event
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

_DRAIN_DRAWS = 1000


class ReplayFeed(IteratorFeed):
    """`batching` is that of the steps, after joining. Its packing plans for the smaller batches that are fetched."""

    def __init__(self, dataset: Any, batching: Batching, settings: ReplaySettings) -> None:
        super().__init__(dataset, batching)
        self.settings, self.copier = settings, settings.copier()
        # Pinning would give each copy storage of its own, and no thread could keep its draws apart from the model's.
        workers = batching.workers._replace(processes=max(batching.workers.processes, 1), pin_memory=False)
        inner = replace(
            batching, batch_size=batching.batch_size // settings.concat_size, accumulation=1, workers=workers
        )
        self.source: Source = (StreamSource if is_stream(dataset) else IndexedSource)(dataset, inner, self.copier)
        self.is_bounded = self.copier.factor is not None
        total = None if self.source.length is None else self.copier.total(self.source.length)
        if total is not None:
            if total < (needed := settings.concat_size * batching.accumulation):
                raise ConfigError(f"data.replay: a pass gives {total} batches, and one step joins {needed}.")
            self.steps_per_epoch = total // needed * batching.passes
        self._length = None if is_stream(dataset) else len(dataset)
        self._state: dict[str, Any] = {"epoch": 0, "start": None, "cache": None, "fresh": 0, "replayed": 0}
        self._cache: ReplayCache | None = None
        self._counted: list[Event] = []
        self._waited = 0.0
        self._following: Any = None  # The source's state at the start of the next pass.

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
        cache = self._cache = self._cache or self._open()
        return iter(lambda: self._step(cache), None)

    def _open(self) -> ReplayCache:
        settings, state, saved = self.settings, self._state, self._state["cache"]
        if self._reader is None:
            marks = saved["marks"] if saved else [(0, None)]
            self._reader = self.source.open(self.pass_index, [(at, own or state["start"]) for at, own in marks])
        seed = derive_seed(self.batching.seed, "replay draws", self.batching.ranks.rank, self.pass_index)
        cache = ReplayCache(iter(self._fetch, None), settings.cache_size, settings.max_bytes, seed, saved)
        if saved:
            if cache.is_draining:
                self._fetch()  # The end of the pass, which the reader gives again.
            self._counted.clear()  # Counted when they were first fetched.
        state["cache"] = None
        return cache

    def _fetch(self) -> Fetched | None:
        started = perf_counter()
        try:
            fetched = next(self._reader)  # type: ignore[arg-type]
        except SampleError as error:
            raise SampleError(f"data.replay: fetching from the source failed. {error}") from error
        except RuntimeError as error:
            raise RuntimeError(f"data.replay: {error}") from error
        self._waited += perf_counter() - started
        self._counted += fetched.info.events
        if fetched.info.micro_batches:
            return fetched
        self._following = fetched.after
        return None

    def _step(self, cache: ReplayCache) -> Step | None:
        size, state, self._waited = self.settings.concat_size, self._state, 0.0
        groups = [cache.draw(size) for _ in range(self.batching.accumulation)]
        if len(groups[-1]) < size:
            self._drop(sum(map(len, groups)))
            return None
        fresh = sum(entry.is_fresh for group in groups for entry in group)
        state["fresh"] += fresh
        state["replayed"] += size * len(groups) - fresh
        figures = {
            "replay/fresh_batches": state["fresh"],
            "replay/replayed_batches": state["replayed"],
            "replay/cache_fill": (len(cache.slots) + size) / cache.size,
            "replay/wait_time": self._waited,
        }
        micro_batches = list(map(_micro_batch, groups))
        samples = sum(batch.samples for batch in micro_batches)
        events, self._counted = self._counted, []
        return Step(micro_batches, samples, events, figures)

    def _drop(self, entries: int) -> None:
        if entries:
            self._counted.append(("dropped_replays", entries, None))

    def end_pass(self, unused: Iterator[Step]) -> None:
        cache: Any = self._cache
        if (step := next(unused, None)) is not None:
            self._counted += step.events
            self._drop(len(step.micro_batches) * self.settings.concat_size)
            limit = _DRAIN_DRAWS + self._state["fresh"] + self._state["replayed"]
            self._drop(sum(1 for _ in zip(range(limit), iter(lambda: cache.draw(1), []), strict=False)))
        self.events += self._counted
        self._counted, self._cache = [], None
        self._state.update(epoch=self._state["epoch"] + 1, start=self._following if cache.is_draining else None)
        if not cache.is_draining:  # No end in sight.
            self.close()

    def __iter__(self) -> Iterator[Any]:
        """The micro-batches of this rank's first pass, which leaves the trainer's position alone."""
        with closing(ReplayFeed(self._dataset, replace(self.batching, passes=1), self.settings)) as twin:
            yield from (batch.data for step in twin.steps(0, 0) for batch in step.micro_batches)

    def state_dict(self) -> dict[str, Any]:
        return self._state | ({"cache": self._cache.state_dict()} if self._cache else {})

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
        }

    def describe(self) -> str:
        factor, inner = self.copier.factor, self.source.batching
        steps = "" if self.steps_per_epoch is None else f"; {self.steps_per_epoch // inner.passes} steps a pass"
        return (
            f"batches of {inner.batch_size} {'packs' if inner.packing else 'samples'}, each replayed "
            f"{'an unknown number of' if factor is None else f'{factor:g}'} times from a cache of "
            f"{self.settings.cache_size}, with {inner.workers.processes} worker(s) a rank{steps}"
        )

    def remedy(self, slowdown: float) -> str:
        factor = self.copier.factor
        more = f"{slowdown:.1f} times as many copies" if factor is None else f"{factor * slowdown:.1f} copies a batch"
        return f"Raise num_worker, or have data.replay.augment make {more}."

    def close(self) -> None:
        self._state, self._cache = self.state_dict(), None
        super().close()


def _micro_batch(group: list[Drawn]) -> MicroBatch:
    """Fillers are left out, unless there is nothing else."""
    real = [entry for entry in group if entry.source.info.micro_batches[0].samples] or group[:1]
    parts = [entry.source.info.micro_batches[0] for entry in real]
    data = serve(real, len(group) > 1)
    return MicroBatch(data, [own for part in parts for own in part.ids], sum(part.samples for part in parts))
