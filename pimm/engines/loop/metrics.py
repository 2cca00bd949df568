"""Everything that a run measures: the rows of its logs, the hooks' running means, and the counts of its data."""

from typing import Any

from pimm.datasets.loading.batches import Step
from pimm.datasets.tally import Event
from pimm.engines.loop.counters import DataCounters
from pimm.parallel import DataRanks
from pimm.utils.events import EventStorage
from pimm.writers.buffer import LogBuffer


class Metrics:
    """A step only records its numbers, some of them as tensors. They are read and averaged at the next `flush`."""

    def __init__(self, max_bad_samples: int, ranks: DataRanks) -> None:
        self.logs = LogBuffer()
        self.storage = EventStorage()
        self.counters = DataCounters(max_bad_samples, ranks)

    def begin_step(self, number: int, step: Step) -> None:
        """Open the step's row, and take in what its loading counted and measured."""
        self.logs.open_row(number)
        if step.events:
            self.counters.add(step.events)
        if step.metrics:
            self.logs.log(step.metrics)

    def flush(self, events: list[Event]) -> None:
        """Read what waits on the device, and hand it to the logs. All ranks call this together.

        `events` are counts that belong to no step. They are taken out of the list.
        """
        self.storage.materialize()
        self.logs.flush()
        self.counters.add(events)
        events.clear()
        self.counters.reduce_across_ranks()

    def state_dict(self) -> dict[str, Any]:
        """Call after `flush`."""
        return {
            "counters": self.counters.state_dict(),
            "storage": self.storage.state_dict(),
            "open_row": self.logs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counters.load_state_dict(state["counters"])
        self.storage.load_state_dict(state["storage"])
        self.logs.load_state_dict(state["open_row"])
