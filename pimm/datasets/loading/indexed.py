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
    """Hands the positions of a round's steps to workers, and yields what they load. The trainer calls `steps`.

    For hooks it also iterates like a `DataLoader`: over a round's micro-batches, without moving the trainer's position.
    """

    def __init__(self, dataset: Any, batching: Batching) -> None:
        super().__init__(dataset, batching)
        self.fetcher = StepFetcher(dataset, batching)
        self.steps_per_epoch = self.fetcher.steps_per_pass * batching.passes
        self.round_index = 0
        self._last_run_step = 0

    def _run_steps(self, start: int) -> range:
        """The round's steps from `start` on, numbered over the whole run from 1."""
        return range(self.round_index * len(self) + start + 1, (self.round_index + 1) * len(self) + 1)

    def _read(self, run_steps: range, skipped: Container[int] = ()) -> Reader:
        self.fetcher.use(self._dataset)
        positions = (self._position(run_step) for run_step in run_steps if run_step not in skipped)
        workers = self.batching.workers
        return Reader.map(self.fetcher, positions, workers._replace(processes=min(workers.processes, len(run_steps))))

    def _position(self, run_step: int) -> tuple[int, int]:
        return divmod(run_step - 1, self.fetcher.steps_per_pass)

    def steps(self, round_index: int, start: int) -> Generator[Step, None, None]:
        self.round_index = round_index
        run_steps = self._run_steps(start)
        skipped = self.batching.skipped
        self._reader = reader = self._read(run_steps, skipped)
        with closing(self):
            for run_step in run_steps:
                self._last_run_step = run_step
                yield Step([]) if run_step in skipped else next(reader)
            next(reader, None)  # Its end reports a worker that died after its last step.

    def reload(self, halvings: int) -> list[MicroBatch]:
        return self._load_here(self._last_run_step, replace(self.batching, halvings=halvings)).micro_batches

    def look_up(self, run_step: int, ranks: int) -> list[Step]:
        """Each of `ranks` ranks' part of the run's step `run_step`, with its samples."""
        batchings = (replace(self.batching, ranks=DataRanks(rank, ranks), keeps_samples=True) for rank in range(ranks))
        return [self._load_here(run_step, batching) for batching in batchings]

    def _load_here(self, run_step: int, batching: Batching) -> Step:
        fetcher = copy(self.fetcher)
        fetcher.batching = batching
        return next(Reader.map(fetcher, [self._position(run_step)], Workers()))

    def set_epoch(self, epoch: int) -> None:
        self.round_index = epoch

    def __iter__(self) -> Iterator[Any]:
        with closing(self._read(self._run_steps(0))) as steps:
            yield from (batch.data for step in steps for batch in step.micro_batches)
        self.round_index += 1

    def signature(self) -> dict[str, Any]:
        return {
            "dataset_length": self.fetcher.dataset_length,
            **self.batching.signature(),
            **self.fetcher.bucket_signature(),
        }

    def describe(self) -> str:
        fetcher = self.fetcher
        text = f"{fetcher.dataset_length} samples, {fetcher.steps_per_pass} steps an epoch"
        if self.batching.packing:
            return f"{text} of {fetcher.slots_per_step} packs"
        if fetcher.buckets is not None:
            return f"{text} of up to {fetcher.slots_per_step} samples, each from one bucket"
        left_out = len(fetcher.order) - fetcher.steps_per_pass * fetcher.slots_per_step
        text += f" of {min(fetcher.slots_per_step, len(fetcher.order))} samples"
        return text + (f"; each epoch leaves out {left_out}, which fill no whole step" if left_out > 0 else "")
