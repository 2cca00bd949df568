"""The feed of an iterable dataset, which has one reader per rank.

Each step travels with the stream's state just after it, so reading ahead never runs ahead of a checkpoint.
"""

import itertools
import logging
from collections.abc import Iterator, Sized
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import GeneratorType
from typing import Any

from pimm.datasets import tally
from pimm.datasets.loading.batches import MicroBatch, Step, Stream
from pimm.datasets.loading.feed import Batching, IteratorFeed
from pimm.datasets.loading.joining import join
from pimm.datasets.loading.samples import report_bad_sample
from pimm.datasets.loading.stream_probe import copy_or_none, repeats_on_ranks
from pimm.datasets.loading.workers import Reader, Workers
from pimm.datasets.mix import is_mixed
from pimm.datasets.protocol import has_state
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed, seed_at, seed_host

logger = logging.getLogger("pimm")

DROPPED = "dropped_samples"
_END = object()
_DRAIN_STEPS = 1000
Position = dict[str, Any]


def start_of_pass(pass_index: int) -> Position:
    return {"epoch": pass_index, "step": 0, "stream": None}


def check_length(stream: Any, planned: int | None) -> None:
    """Refuse a stream whose `__len__` a hook has changed."""
    if planned is not None and len(stream) != planned:
        raise ConfigError(
            f"data.train had a __len__ of {planned} when the run began, and now has {len(stream)}. It fixes the steps "
            "in a round and the schedule. Keep it constant, or remove that method and set max_iter."
        )


class SeededStream:
    """The `Stream` of a user's dataset: restored through its `state_dict`, or else read again and discarded.

    A dataset is expected to split itself over the ranks. For one that does not, `readers` is their number: then all
    read the same samples under the same seeds, and each keeps every `readers`-th.
    """

    def __init__(self, dataset: Any, seed: int, rank: int = 0, max_bad_samples: int = 0, readers: int = 1) -> None:
        self.dataset = dataset
        self.seed = seed
        self.rank = rank
        self.readers = readers
        self.max_bad_samples = max_bad_samples
        self.is_stateful = has_state(dataset)
        #: The pass that the next `load_state_dict` lands in.
        self.pass_index = 0
        self._read = 0
        self._restored: dict[str, Any] | None = None

    def _begin_pass(self, pass_index: int) -> None:
        seed_host(derive_seed(self.seed, "stream", pass_index))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(pass_index)

    def read(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        restored = dict(self._restored or {"read": 0})
        self._restored = None
        base = derive_seed(self.seed, "stream", epoch, self.rank if self.readers == 1 else 0)
        if restored["read"] and "dataset" in restored:  # `set_epoch` might rewind it.
            seed_host(derive_seed(self.seed, "stream", epoch))
        else:
            self._begin_pass(epoch)
        iterator = iter(self.dataset)
        failures = 0
        self._read = restored["read"] if self.is_stateful else 0
        while True:
            ordinal = self._read
            self._read += 1
            seed_host(seed_at(base, ordinal))
            try:
                sample = next(iterator, _END)
            except Exception as error:
                if ordinal >= restored["read"]:
                    # A generator is finished once it has raised, so there is no going on with it.
                    failures += 1
                    allowed = failures <= self.max_bad_samples and not isinstance(iterator, GeneratorType)
                    report_bad_sample(f"{ordinal} of rank {self.rank}'s stream", error, allowed)
                continue
            if sample is _END and ordinal == 0 and restored.pop("dataset", None) is not None:
                self._read = 0  # The restored state was that of the end of the last pass.
                yield from self.read(epoch)
                return
            if sample is _END:
                self._read = 0
                return
            if self.readers > 1 and ordinal % self.readers != self.rank:
                tally.collect()  # Another rank counts them.
            elif ordinal >= restored["read"]:
                yield (sample.get("__key__", ordinal) if isinstance(sample, dict) else ordinal), sample
            elif ordinal == restored["read"] - 1:
                tally.collect()  # Counted when they were first read.

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None:
            return self._restored
        return {"read": self._read, **({"dataset": deepcopy(self.dataset.state_dict())} if self.is_stateful else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state
        if "dataset" in state:
            if state["read"]:
                self._begin_pass(self.pass_index)
            self.dataset.load_state_dict(deepcopy(state["dataset"]))


class StepProducer:
    """Cuts a stream into steps, pass after pass. Yields (step, position after it); an empty step ends a pass."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.batching = batching
        rank = batching.ranks.rank
        is_unsplit = batching.splits_streams and repeats_on_ranks(dataset, batching.seed, batching.ranks)
        readers = batching.ranks.size if is_unsplit else 1
        self.source = SeededStream(dataset, batching.seed, rank, batching.max_bad_samples, readers)
        self.stream: Stream = batching.packing.stream(self.source, rank) if batching.packing else self.source
        self._sought: Position | None = None

    def seek(self, position: Position) -> None:
        """Put the dataset at `position`. Reading from there leaves it as it then is, with what hooks did meanwhile."""
        self._sought = position
        self.source.pass_index = position["epoch"]
        if position["stream"] is not None:
            self.stream.load_state_dict(position["stream"])

    def use(self, dataset: Any, position: Position) -> None:
        """Take the dataset that a hook has put in place of the old one, if it did."""
        if dataset is not self.source.dataset:
            self.source.dataset = dataset
            self.source.is_stateful = has_state(dataset)
            self.seek(position)

    def __call__(self, position: Position) -> Iterator[tuple[Step, Position]]:
        size = self.batching.per_rank * self.batching.accumulation
        if position is not self._sought:
            self.seek(position)
        self._sought = None
        number = position["step"]
        exhausted = position.get("exhausted", False)
        for epoch in itertools.count(position["epoch"]):
            items = iter(()) if exhausted else self.stream.read(epoch)
            while len(chunk := list(itertools.islice(items, size))) == size:
                number += 1
                yield self._step(chunk, epoch, number), self._position(epoch, number)
            if chunk and (number == 0 or self.batching.packing):
                yield self._step(chunk, epoch, number + 1), self._position(epoch, number + 1) | {"exhausted": True}
            elif chunk:
                tally.count(DROPPED, len(chunk))
            yield Step([], 0, tally.collect()), self._position(epoch + 1, 0)
            number = 0
            exhausted = False

    def _position(self, epoch: int, number: int) -> Position:
        return {"epoch": epoch, "step": number, "stream": self.stream.state_dict()}

    def _step(self, chunk: list[tuple[Any, Any]], epoch: int, number: int) -> Step:
        batching = self.batching
        seed_host(derive_seed(batching.seed, "collate", epoch, number, batching.ranks.rank))
        mixed = is_mixed(batching.mix_prob, batching.seed, epoch, number)
        micro_batches = []
        for start in range(0, len(chunk), batching.per_rank):
            ids, samples = map(list, zip(*chunk[start : start + batching.per_rank], strict=True))
            micro_batches += join(batching, ids, samples, mixed)
        if batching.ranks.size > 1:
            data = micro_batches[-1].data
            missing = batching.accumulation - len(micro_batches)
            micro_batches += [MicroBatch(deepcopy(data), (), 0) for _ in range(missing)]
        return Step(micro_batches, sum(batch.samples for batch in micro_batches), tally.collect())


class StreamLoader(IteratorFeed):
    """A dataset's `__len__`, if it has one, is the number of samples that it yields in this process."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        if batching.mix_prob and batching.per_rank % 2 and batching.ranks.size * batching.accumulation > 1:
            raise ConfigError(
                f"mix_prob on a stream needs an even batch per rank, and this one is {batching.per_rank}."
            )
        super().__init__(dataset, batching)
        self.producer = StepProducer(dataset, batching)
        self._length = len(dataset) if isinstance(dataset, Sized) else None
        if self._length is not None and batching.packing is None:
            share = self._length // self.producer.source.readers
            steps = max(share // (batching.per_rank * batching.accumulation), 1)
            self.steps_per_epoch = batching.ranks.fewest(steps) * batching.passes
        #: After the last step given out, and before it.
        self.position = self._before = start_of_pass(0)
        self._current = 0  # The pass being read.
        self._last: list[tuple[Step, Position]] = []
        self._unread: list[tuple[Step, Position]] = []

    @property
    def pass_index(self) -> int:  # type: ignore[override]
        return self.position["epoch"]

    def begin_round(self, round_index: int) -> None:
        # Without a state, starting anew may mean reading all of the pass again. So it is done only if need be.
        if self._is_dataset_exposed:
            check_length(self._dataset, self._length)
            self.close()
            self.producer.use(self._dataset, self.position)

    def read_pass(self) -> Iterator[Step]:
        self._reader = self._reader or Reader.produce(partial(self.producer, self.position), self.batching.workers)
        unread = self._unread
        self._unread = []
        self._current = self.pass_index
        for step, position in itertools.chain(unread, self._reader):
            self._before = self.position
            self.position = position
            self._last = [(step, position)]
            if not step.micro_batches:
                self.events += step.events
                return
            yield step

    def overrun(self) -> None:
        """The next round begins with that step."""
        self._unread = self._last
        self.position = self._before
        self.note_length(is_longer=True)

    def end_pass(self, unused: Iterator[Step]) -> None:
        """Read on to the end, so that the next pass starts as it always does."""
        for step in itertools.islice(unused, self.position["step"] + _DRAIN_STEPS):
            self.events += [*step.events, (DROPPED, step.samples, None)]
        if self.pass_index == self._current:  # No end in sight.
            self.set_epoch(self._current + 1)

    def end_round(self) -> None:
        """Hooks find the dataset where the worker left it."""
        if self.producer.source.is_stateful:
            self.close()
            self.producer.seek(self.position)

    def __iter__(self) -> Iterator[Any]:
        """The micro-batches of a pass over a copy of the dataset, which leaves the trainer's position alone."""
        for step, _ in deepcopy(self.producer)(start_of_pass(self.pass_index)):
            if not step.micro_batches:
                return
            yield from (batch.data for batch in step.micro_batches)

    def reload(self, halvings: int) -> list[MicroBatch] | None:
        """From a copy of the dataset. One without a state is read again from the start of the pass."""
        if (producer := copy_or_none(self.producer)) is None:
            return None
        producer.batching = replace(self.batching, halvings=halvings)
        step, _ = next(Reader.produce(partial(producer, deepcopy(self._before)), Workers()))
        return step.micro_batches

    def keep_samples(self) -> None:
        self.producer.batching = replace(self.batching, keeps_samples=True)

    def set_epoch(self, epoch: int) -> None:
        self.close()
        self.position = start_of_pass(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.position = state
        self.producer.seek(state)
        if state["step"] and not self.producer.source.is_stateful:
            logger.info(f"data.train has no state_dict, so it is fast-forwarded through {state['step']} steps.")

    def signature(self) -> dict[str, Any]:
        signature = {"data_ranks": self.batching.ranks.size, **self.batching.signature()}
        if self.producer.source.readers > 1:
            signature["stream_readers"] = self.producer.source.readers
        return signature

    def describe(self) -> str:
        size = self.batching.batch_size * self.batching.accumulation
        text = f"a stream, {size} {'packs' if self.batching.packing else 'samples'} a step"
        if self.producer.source.readers > 1:
            text += ". It gives every rank the same samples, so each reads them all and keeps its share"
        return text

    def close(self) -> None:
        super().close()
        self._unread = []
