"""The feed of a dataset with an index."""

from collections.abc import Container, Generator, Iterator
from contextlib import closing
from copy import copy
from dataclasses import replace
from typing import Any

from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.feed import Batching, Feed
from pimm.datasets.loading.fetch import StepFetcher
from pimm.datasets.loading.workers import Reader, Workers
from pimm.parallel import DataRanks


class TrainLoader(Feed):
    """Iterating it yields the micro-batches of a round, without moving the trainer's position."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        super().__init__(dataset, batching)
        self.fetcher = StepFetcher(dataset, batching)
        self.steps_per_epoch = self.fetcher.steps_per_pass * batching.passes
        self.round_index = 0
        self._last_number = 0

    def _numbers(self, start: int) -> range:
        """The round's steps from `start` on, numbered over the whole run from 1."""
        return range(self.round_index * len(self) + start + 1, (self.round_index + 1) * len(self) + 1)

    def _read(self, numbers: range, skipped: Container[int] = ()) -> Reader:
        self.fetcher.use(self._dataset)
        positions = (self._position(number) for number in numbers if number not in skipped)
        workers = self.batching.workers
        return Reader.map(self.fetcher, positions, workers._replace(processes=min(workers.processes, len(numbers))))

    def _position(self, number: int) -> tuple[int, int]:
        return divmod(number - 1, self.fetcher.steps_per_pass)

    def steps(self, round_index: int, start: int) -> Generator[Step, None, None]:
        self.round_index = round_index
        numbers = self._numbers(start)
        skipped = self.batching.skipped
        self._reader = reader = self._read(numbers, skipped)
        with closing(self):
            for number in numbers:
                self._last_number = number
                yield Step([]) if number in skipped else next(reader)
            next(reader, None)  # Its end reports a worker that died after its last step.

    def reload(self, halvings: int) -> list[MicroBatch]:
        return self._load_here(self._last_number, replace(self.batching, halvings=halvings)).micro_batches

    def look_up(self, number: int, ranks: int) -> list[Step]:
        """Each of `ranks` ranks' part of the run's step `number`, with its samples."""
        batchings = (replace(self.batching, ranks=DataRanks(rank, ranks), keeps_samples=True) for rank in range(ranks))
        return [self._load_here(number, batching) for batching in batchings]

    def _load_here(self, number: int, batching: Batching) -> Step:
        fetcher = copy(self.fetcher)
        fetcher.batching = batching
        return next(Reader.map(fetcher, [self._position(number)], Workers()))

    def set_epoch(self, epoch: int) -> None:
        self.round_index = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(self._read(self._numbers(0))) as steps:
            yield from (batch.data for step in steps for batch in step.micro_batches)
        self.round_index += 1

    def signature(self) -> dict[str, Any]:
        return {"dataset_length": self.fetcher.length, **self.batching.signature(), **self.fetcher.bucket_signature()}

    def describe(self) -> str:
        fetcher = self.fetcher
        text = f"{fetcher.length} samples, {fetcher.steps_per_pass} steps a pass"
        if self.batching.packing:
            return f"{text} of {fetcher.size} packs"
        if fetcher.buckets is not None:
            return f"{text} of up to {fetcher.size} samples, each from one bucket"
        left_out = len(fetcher.order) - fetcher.steps_per_pass * fetcher.size
        text += f" of {min(fetcher.size, len(fetcher.order))} samples"
        return text + (f"; each pass leaves out {left_out}, which fill no whole step" if left_out > 0 else "")
