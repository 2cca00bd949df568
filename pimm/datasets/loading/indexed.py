"""The feed of a dataset with an index."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.feed import Batching, Feed
from pimm.datasets.loading.fetch import StepFetcher
from pimm.datasets.loading.workers import Reader


class TrainLoader(Feed):
    """Iterating it yields the micro-batches of a round, without moving the trainer's position."""

    def __init__(self, dataset: Any, batching: Batching) -> None:
        super().__init__(dataset, batching)
        self.fetcher = StepFetcher(dataset, batching)
        self.steps_per_epoch = self.fetcher.steps_per_pass * batching.passes
        self.round_index = 0

    def _read(self, start: int) -> Reader:
        self.fetcher.use(self._dataset)
        numbers = range(self.round_index * len(self) + start, (self.round_index + 1) * len(self))
        positions = (divmod(number, self.fetcher.steps_per_pass) for number in numbers)
        workers = self.batching.workers
        return Reader.map(self.fetcher, positions, workers._replace(processes=min(workers.processes, len(numbers))))

    def steps(self, round_index: int, start: int) -> Generator[Step, None, None]:
        self.round_index = round_index
        self._reader = self._read(start)
        with closing(self):
            yield from self._reader

    def set_epoch(self, epoch: int) -> None:
        self.round_index = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(self._read(0)) as steps:
            yield from (batch.data for step in steps for batch in step.micro_batches)
        self.round_index += 1

    def signature(self) -> dict[str, Any]:
        return {"dataset_length": self.fetcher.length, **self.batching.signature()}

    def describe(self) -> str:
        fetcher = self.fetcher
        text = f"{fetcher.length} samples, {fetcher.steps_per_pass} steps a pass"
        if self.batching.packing:
            return f"{text} of {fetcher.size} packs"
        left_out = len(fetcher.order) - fetcher.steps_per_pass * fetcher.size
        text += f" of {min(fetcher.size, len(fetcher.order))} samples"
        return text + (f"; each pass leaves out {left_out}, which fill no whole step" if left_out > 0 else "")
