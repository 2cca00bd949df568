"""Fetches the remote bytes of the steps to come. The order is a pure function of the position, so they are known."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import get_worker_info

from pimm.utils import comm, fs
from pimm.utils.fs import blocks

_MOST_SAMPLES = 2048


class ReadAhead:
    """One loading process's. It plans many steps at a time, so that neighbouring samples come in one request."""

    def __init__(self) -> None:
        self._planned: deque[tuple[int, int, int]] = deque()  # Each step's number, samples, and blocks to fetch.
        self._requested: set[tuple[str, int]] = set()
        self._samples = self._blocks = 0

    def advance(self, dataset: Any, indices_of: Callable[[int], Iterable[int]], number: int, steps: int) -> None:
        """Call before loading step `number` of a pass of `steps`. `indices_of` gives this rank's samples of a step."""
        if not fs.has_remote_files() or not hasattr(dataset, "remote_spans"):
            return
        if not self._planned or self._planned[0][0] != number:  # A new pass.
            self._planned.clear()
            self._requested.clear()
            self._samples = self._blocks = 0
        stride = worker.num_workers if (worker := get_worker_info()) else 1
        most_blocks = blocks.blocks_ahead(stride * comm.get_local_size())
        if self._samples <= _MOST_SAMPLES // 2 and self._blocks <= most_blocks // 2:
            first = self._planned[-1][0] + stride if self._planned else number
            self._plan(dataset, indices_of, range(first, steps, stride), most_blocks)
        _, samples, count = self._planned.popleft()
        self._samples = self._samples - samples
        self._blocks = self._blocks - count

    def _plan(self, dataset: Any, indices_of: Callable[[int], Iterable[int]], steps: range, most_blocks: int) -> None:
        wanted: list[tuple[blocks.RemoteFile, int]] = []
        earlier = self._requested
        self._requested = set()
        for step in steps:
            indices = list(indices_of(step))
            before = self._blocks
            for span in (span for index in indices for span in dataset.remote_spans(index)):
                if self._blocks >= most_blocks:
                    break
                if (file := fs.known_file(span.url)) is None:  # Its size is unknown, and taken to be a block.
                    fs.prefetch_file(span.url)
                    self._blocks += 1
                    continue
                for number in file.blocks(span.start, span.stop)[:most_blocks]:
                    if (span.url, number) not in self._requested:
                        self._requested.add((span.url, number))
                        if not file.touch(number) and (span.url, number) not in earlier:
                            wanted.append((file, number))
                            self._blocks += 1
            self._planned.append((step, len(indices), self._blocks - before))
            self._samples += len(indices)
            if self._samples >= _MOST_SAMPLES or self._blocks >= most_blocks:
                break
        blocks.prefetch(wanted)
