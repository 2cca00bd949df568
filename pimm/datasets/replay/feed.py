"""`data.replay`: the trainer's steps, drawn from a cache that drains at the end of each pass."""

import logging
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

from pimm.datasets.batches import MicroBatch, Step
from pimm.datasets.feed import Batching, Feed, agree, is_stream
from pimm.datasets.replay.cache import Drawn, Fetched, ReplayCache
from pimm.datasets.replay.concatenate import join
from pimm.datasets.replay.settings import ReplaySettings
from pimm.datasets.replay.sources import IndexedSource, Source, StreamSource
from pimm.datasets.replay.storage import bytes_of, private_copy
from pimm.datasets.workers import Reader
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import derive_seed

logger = logging.getLogger("pimm")

_DRAIN_DRAWS = 1000


class ReplayFeed(Feed):
    """`batching` is that of the steps, after joining. Its packing plans for the smaller batches that are fetched."""

    def __init__(self, dataset: Any, batching: Batching, settings: ReplaySettings) -> None:
        super().__init__(dataset)
        self.batching, self.settings, self.copier = batching, settings, settings.copier()
        self.batch_size = batching.per_rank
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
        is_even = not is_stream(dataset) and batching.packing is None and len(dataset) >= batching.batch_size
        self._must_agree = not (is_even and self.is_bounded and not batching.mix_prob)
        self._state: dict[str, Any] = {"epoch": 0, "start": None, "cache": None, "fresh": 0, "replayed": 0}
        self._reader: Reader | None = None
        self._cache: ReplayCache | None = None
        self._ahead: deque[Fetched] = deque()
        self._counted: list[tuple[str, int, str | None]] = []
        self._waited = 0.0
        self._following: Any = None  # The source's state at the start of the next pass.

    def steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        given = start
        while self._state["epoch"] < (epoch + 1) * self.batching.passes:
            cache = self._cache or self._open()
            while True:
                step = self._step(cache)
                agreed = agree(step) if self._must_agree else step
                if agreed is None:
                    break
                if given == self.steps_per_epoch:
                    raise ConfigError("data.train runs on past its __len__. Remove that method, and set max_iter.")
                given += 1
                yield agreed
            self._end_pass(cache, step)
        if given < (self.steps_per_epoch or 0):
            self.note_length(is_longer=False)

    def _open(self) -> ReplayCache:
        settings, state, saved = self.settings, self._state, self._state["cache"]
        if self._reader is None:
            marks = saved["marks"] if saved else [(0, None)]
            self._reader = self.source.open(state["epoch"], [(at, own or state["start"]) for at, own in marks])
        seed = derive_seed(self.batching.seed, "replay draws", self.batching.rank, state["epoch"])
        cache = ReplayCache(settings.cache_size, settings.max_bytes, seed, self._fetch)
        if saved:
            cache.refill(saved)
            if cache.is_draining:
                self._fetch()  # The end of the pass, which the reader gives again.
            self._counted.clear()  # Counted when they were first fetched.
        self._cache, state["cache"] = cache, None
        return cache

    def _read(self) -> Fetched:
        try:
            fetched = next(self._reader)  # type: ignore[arg-type]
        except SampleError as error:
            raise SampleError(f"data.replay: fetching from the source failed. {error}") from error
        except RuntimeError as error:
            raise RuntimeError(f"data.replay: {error}") from error
        return fetched._replace(nbytes=bytes_of(fetched.copies))

    def _fetch(self) -> Fetched | None:
        started = perf_counter()
        fetched = self._ahead.popleft() if self._ahead else self._read()
        self._waited += perf_counter() - started
        self._counted += fetched.info.events
        if fetched.info.micro_batches:
            return fetched
        self._following = fetched.after
        return None

    def _read_ahead(self, cache: ReplayCache) -> None:
        """While the cache drains, let the next pass take the room that it frees, so that the source never idles."""
        entries = len(cache.slots) + sum(max(len(fetched.copies), 1) for fetched in self._ahead)
        has_room = entries < cache.size and cache.nbytes + sum(own.nbytes for own in self._ahead) < cache.max_bytes
        if has_room and self._reader is not None and self._reader.is_ready():
            self._ahead.append(self._read())

    def _step(self, cache: ReplayCache) -> Step | None:
        size, state, self._waited = self.settings.concat_size, self._state, 0.0
        groups = [cache.draw(size) for _ in range(self.batching.accumulation)]
        if len(groups[-1]) < size:
            self._drop(sum(map(len, groups)))
            return None
        if cache.is_draining:
            self._read_ahead(cache)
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
        samples = sum(batch.samples for batch in micro_batches) * self.batching.world_size
        events, self._counted = self._counted, []
        return Step(micro_batches, samples, events, figures)

    def _drop(self, entries: int) -> None:
        if entries:
            self._counted.append(("dropped_replays", entries, None))

    def _end_pass(self, cache: ReplayCache, unused: Step | None) -> None:
        """`unused` is a step that this rank still had when another ran out."""
        if unused is not None:
            self._counted += unused.events
            self._drop(len(unused.micro_batches) * self.settings.concat_size)
            limit = _DRAIN_DRAWS + self._state["fresh"] + self._state["replayed"]
            self._drop(sum(1 for _ in zip(range(limit), iter(lambda: cache.draw(1), []), strict=False)))
        self.events += self._counted
        self._counted, self._cache = [], None
        self._state.update(epoch=self._state["epoch"] + 1, start=self._following if cache.is_draining else None)
        if not cache.is_draining:  # No end in sight.
            self.close()

    def __iter__(self) -> Iterator[Any]:
        """The micro-batches of this rank's first pass, which leaves the trainer's position alone."""
        twin = ReplayFeed(self.dataset, replace(self.batching, passes=1), self.settings)
        try:
            yield from (batch.data for step in twin.steps(0, 0) for batch in step.micro_batches)
        finally:
            twin.close()

    def state_dict(self) -> dict[str, Any]:
        return self._state | ({"cache": self._cache.state_dict()} if self._cache else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._state = dict(state)
        if state["cache"] and isinstance(self.source, StreamSource) and not self.source.producer.source.is_stateful:
            logger.info("data.train has no state_dict, so it is fast-forwarded to refill the replay cache.")

    def signature(self) -> dict[str, Any]:
        settings = self.settings
        return self.batching.signature() | {
            "the length of data.train": None if is_stream(self.dataset) else len(self.dataset),
            "the number of ranks (data.replay is on)": self.batching.world_size,
            "batch_size (data.replay is on)": self.batching.batch_size,
            "data.replay.cache_size": settings.cache_size,
            "data.replay.concat_size": settings.concat_size,
            "data.replay.max_bytes": settings.max_bytes,
            "the number of copies of data.replay.augment": self.copier.factor,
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
        self._ahead.clear()
        if self._reader is not None:
            self._reader.close()
            self._reader = None


def _micro_batch(group: list[Drawn]) -> MicroBatch:
    """Fillers are left out, unless there is nothing else."""
    real = [entry for entry in group if entry.source.info.micro_batches[0].samples] or group[:1]
    parts = [entry.source.info.micro_batches[0] for entry in real]
    if len(group) > 1:
        data = join([entry.batch for entry in real])
    else:
        data = real[0].batch if len(real[0].source.copies) == 1 else private_copy(real[0].batch)
    return MicroBatch(data, [own for part in parts for own in part.ids], sum(part.samples for part in parts))
