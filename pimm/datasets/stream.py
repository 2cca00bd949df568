"""The training loader of an iterable dataset, which has one reader per rank and splits itself over ranks.

Each step travels with the stream's state just after it, so reading ahead never runs ahead of a checkpoint.
"""

import itertools
import logging
from collections.abc import Generator, Iterator, Sized
from copy import deepcopy
from functools import partial
from types import GeneratorType
from typing import Any

from pimm.datasets import tally
from pimm.datasets.batches import MicroBatch, Step, Stream
from pimm.datasets.feed import Batching, Feed, agree, fewest_over_ranks, has_state
from pimm.datasets.mix import is_mixed, merge_pairs
from pimm.datasets.samples import report_bad_sample
from pimm.datasets.workers import Reader
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed, seed_at, seed_host

logger = logging.getLogger("pimm")

DROPPED = "dropped_samples"
_END = object()
_DRAIN_STEPS = 1000
Position = dict[str, Any]


class SeededStream:
    """The `Stream` of a user's dataset: restored through its `state_dict`, or else read again and discarded."""

    def __init__(self, dataset: Any, seed: int, rank: int = 0, max_bad_samples: int = 0) -> None:
        self.dataset = dataset
        self.seed = seed
        self.rank = rank
        self.max_bad_samples = max_bad_samples
        self.is_stateful = has_state(dataset)
        self._read = 0
        self._restored: dict[str, Any] | None = None

    def read(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        restored, self._restored = dict(self._restored or {"read": 0}), None
        base = derive_seed(self.seed, "stream", epoch, self.rank)
        seed_host(derive_seed(self.seed, "stream", epoch))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if restored["read"] and "dataset" in restored:  # Again, since `set_epoch` may have rewound it.
            self.dataset.load_state_dict(deepcopy(restored["dataset"]))
        iterator, failures = iter(self.dataset), 0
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
                self._restored, self._read = None, 0  # The restored state was that of the end of the last pass.
                yield from self.read(epoch)
                return
            if sample is _END:
                self._read = 0
                return
            if ordinal >= restored["read"]:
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
            self.dataset.load_state_dict(deepcopy(state["dataset"]))


class StepProducer:
    """Cuts a stream into steps, pass after pass. Yields (step, position after it); an empty step ends a pass."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self.batching = batching
        self.source = SeededStream(dataset, batching.seed, batching.rank, batching.max_bad_samples)
        self.stream: Stream = batching.packing.stream(self.source) if batching.packing else self.source

    def __call__(self, position: Position) -> Iterator[tuple[Step, Position]]:
        size = self.batching.per_rank * self.batching.accumulation
        if position["stream"] is not None:
            self.stream.load_state_dict(position["stream"])
        number, exhausted = position["step"], position.get("exhausted", False)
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
            number, exhausted = 0, False

    def _position(self, epoch: int, number: int) -> Position:
        return {"epoch": epoch, "step": number, "stream": self.stream.state_dict()}

    def _step(self, chunk: list[tuple[Any, Any]], epoch: int, number: int) -> Step:
        batching = self.batching
        seed_host(derive_seed(batching.seed, "collate", epoch, number, batching.rank))
        micro_batches = []
        for start in range(0, len(chunk), batching.per_rank):
            ids, samples = map(list, zip(*chunk[start : start + batching.per_rank], strict=True))
            if batching.packing:
                data, ids = batching.packing.collate(samples, ids), list(itertools.chain.from_iterable(ids))
            else:
                data = batching.collate(samples)
            if is_mixed(batching.mix_prob, batching.seed, epoch, number):
                data = merge_pairs(data)
            micro_batches.append(MicroBatch(data, ids, len(ids)))
        if batching.world_size > 1:
            micro_batches += [
                MicroBatch(deepcopy(data), (), 0) for _ in range(batching.accumulation - len(micro_batches))
            ]
        return Step(micro_batches, 0, tally.collect())


class StreamLoader(Feed):
    """A dataset's `__len__`, if it has one, is the number of samples that it yields on this rank."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        if batching.mix_prob and batching.per_rank % 2 and batching.world_size * batching.accumulation > 1:
            raise ConfigError(
                f"mix_prob on a stream needs an even batch per rank, and this one is {batching.per_rank}."
            )
        super().__init__(dataset)
        self.batching = batching
        self.batch_size = batching.per_rank
        self.producer = StepProducer(dataset, batching)
        if isinstance(dataset, Sized) and batching.packing is None:
            steps = max(len(dataset) // (batching.per_rank * batching.accumulation), 1)
            self.steps_per_epoch = fewest_over_ranks(steps) * batching.passes
        self.position: Position = {"epoch": 0, "step": 0, "stream": None}
        self._reader: Reader | None = None
        self._unread: list[tuple[Any, Position]] = []

    def pass_steps(self) -> Iterator[Step]:
        """This rank's remaining steps of the current pass, whatever the other ranks have."""
        if self._reader is None:
            self._reader = Reader.produce(partial(self.producer, self.position), self.batching.workers)
        unread, self._unread = self._unread, []
        for step, position in itertools.chain(unread, self._reader):
            self.position = position
            if not step.micro_batches:
                self.events += step.events
                return
            yield step

    def steps(self, epoch: int, start: int) -> Generator[Step, None, None]:
        given = start
        while (current := self.position["epoch"]) < (epoch + 1) * self.batching.passes:
            steps, before = self.pass_steps(), self.position
            while agreed := agree(step := next(steps, None)):
                if given == self.steps_per_epoch:  # The next round begins with this step.
                    self._unread, self.position = [(step, self.position)], before
                    return self.note_length(is_longer=True)
                given, before = given + 1, self.position
                yield agreed
            if step is not None:
                self._finish_pass(current, itertools.chain([step], steps))
        if given < (self.steps_per_epoch or 0):
            self.note_length(is_longer=False)

    def _finish_pass(self, current: int, steps: Iterator[Step]) -> None:
        """Another rank has run out. Read on to the end, so that the next pass starts as it always does."""
        for step in itertools.islice(steps, self.position["step"] + _DRAIN_STEPS):
            self.events += [*step.events, (DROPPED, sum(batch.samples for batch in step.micro_batches), None)]
        if self.position["epoch"] == current:  # No end in sight.
            self.close()
            self.position = {"epoch": current + 1, "step": 0, "stream": None}

    def __iter__(self) -> Iterator[Any]:
        """The micro-batches of a pass over a copy of the dataset, which leaves the trainer's position alone."""
        start = {"epoch": self.position["epoch"], "step": 0, "stream": None}
        for step, _ in deepcopy(self.producer)(start):
            if not step.micro_batches:
                return
            yield from (batch.data for batch in step.micro_batches)

    def set_epoch(self, epoch: int) -> None:
        self.close()
        self.position = {"epoch": epoch, "step": 0, "stream": None}

    def state_dict(self) -> dict[str, Any]:
        return self.position

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self.position = state
        if state["step"] and not self.producer.source.is_stateful:
            logger.info(f"data.train has no state_dict, so it is fast-forwarded through {state['step']} steps.")

    def signature(self) -> dict[str, Any]:
        return {"the number of ranks (data.train is a stream)": self.batching.world_size, **self.batching.signature()}

    def describe(self) -> str:
        size = self.batching.batch_size * self.batching.accumulation
        return f"a stream, {size} {'packs' if self.batching.packing else 'samples'} a step"

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader, self._unread = None, []
