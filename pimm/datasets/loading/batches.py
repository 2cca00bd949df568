"""What loaders hand to the trainer, and what optional stages hand to loaders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pimm.datasets.loading.order import Order
from pimm.datasets.tally import Event


@dataclass(slots=True)
class MicroBatch:
    """One forward's worth of data on one rank.

    `samples` is 0 for a filler, which a rank with an empty share runs only to join the collectives.
    """

    data: Any
    ids: Sequence[Any]
    samples: int
    uncollated: list[Any] | None = None  # Only for `pimm inspect`.


@dataclass(slots=True)
class Step:
    """This rank's part of one optimizer update. `samples` counts those of all ranks."""

    micro_batches: list[MicroBatch]
    samples: int = 0
    events: Sequence[Event] = ()
    metrics: dict[str, Any] | None = None  # Logged with the step.
    #: The factor on the gradient. It is below 1 for a bucket's short batch, so that every sample weighs the same.
    weight: float = 1.0
    #: The data rank, where each rank numbers its samples by itself. It keeps the samples' seeds apart.
    id_rank: int = 0

    def ids(self) -> list[Any]:
        """The indices or keys of this rank's samples."""
        return [sample for batch in self.micro_batches for sample in batch.ids]

    def with_contents(self, contents: list[Any]) -> "Step":
        """The same step, with other data in its micro-batches. `contents` may lack the last ones."""
        pairs = zip(contents, self.micro_batches, strict=False)
        batches = [MicroBatch(data, batch.ids, batch.samples) for data, batch in pairs]
        return Step(batches, self.samples, weight=self.weight, id_rank=self.id_rank)


class Stream(Protocol):
    """This rank's part of an iterable dataset, seeded per sample, with a position that can be saved."""

    def read(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        """Yield (id, sample) to the end of pass `epoch`; under packing, (list of ids, list of samples).

        After `load_state_dict` it goes on from that position. Otherwise it starts the pass.
        """

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item yielded, as a snapshot in plain containers. Called for every step."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Packing(Protocol):
    """What `pimm.datasets.packing.build_packing` returns for `data.packing`."""

    def order(self) -> Order:
        """For a dataset with an index: slots are the packs, as lists of indices."""

    def begin_pass(self) -> None:
        """Count what the plan of a pass drops. Called on rank 0 as the pass's first step is loaded."""

    def admit(self, index: int, sample: Any) -> Any:
        """A loaded sample, checked against its planned length and perhaps truncated. None drops it."""

    def stream(self, source: Stream, rank: int) -> Stream:
        """For an iterable dataset: the packs of `source`, which is that of the data rank `rank`."""

    def length(self, sample: Any) -> int:
        """The room that a sample of a pack takes."""

    def collate(self, packs: list[list[Any]], ids: list[list[Any]]) -> Any:
        """One micro-batch from its packs of loaded samples. No pack is empty. Runs in the workers."""

    def signature(self) -> dict[str, Any]:
        """Plain values that must not change at resume, under the keys of `SIGNATURE_NAMES`."""
