"""Adds up what loading has skipped, dropped or truncated, over the ranks and over the whole life of the run."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from pimm.datasets.loading.samples import BAD_SAMPLES
from pimm.datasets.tally import Event
from pimm.parallel import DataRanks
from pimm.utils import comm
from pimm.utils.errors import SampleError

logger = logging.getLogger("pimm")

_NOTES_SHOWN = 20


def _merged(events: list[Event]) -> list[Event]:
    """One event per name, and those with a note that may still be shown."""
    totals: Counter[str] = Counter()
    noted: list[Event] = []
    for name, amount, note in events:
        if note and (name == BAD_SAMPLES or len(noted) < _NOTES_SHOWN):
            noted.append((name, amount, note))
        else:
            totals[name] += amount
    return [*noted, *((name, total, None) for name, total in totals.items())]


class DataCounters:
    """The totals by name. A bad sample counts once, however many epochs meet it."""

    def __init__(self, max_bad_samples: int, ranks: DataRanks) -> None:
        self.max_bad_samples = max_bad_samples
        self.ranks = ranks
        self.totals: Counter[str] = Counter()
        self.bad_samples: list[str] = []
        self.pending: list[Event] = []
        self._shown: Counter[str] = Counter()

    def add(self, events: Iterable[Event]) -> None:
        """Take this rank's counts. With other ranks about, they wait for `reduce_across_ranks`."""
        if self.ranks.size == 1:
            self._add(events)
        else:
            self.pending += events

    def reduce_across_ranks(self) -> None:
        """Merge what the ranks have counted. All of them call this together."""
        if comm.any_rank(bool(self.pending)):
            by_rank = self.ranks.gather(_merged(self.pending))
            self.pending = []
            self._add(comm.broadcast(_merged([event for events in by_rank for event in events])))

    def _add(self, events: Iterable[Event]) -> None:
        for name, amount, note in events:
            if name == BAD_SAMPLES and note:
                self._add_bad_sample(amount, note)
                continue
            self.totals[name] += amount
            if note:
                self._shown[name] += 1
                if self._shown[name] <= _NOTES_SHOWN and comm.is_main_process():
                    logger.warning(note)

    def _add_bad_sample(self, amount: int, note: str) -> None:
        sample = note.partition("\n")[0]
        if sample in self.bad_samples:
            return
        if len(self.bad_samples) >= self.max_bad_samples:
            heading = f"More samples have failed than data.max_bad_samples={self.max_bad_samples} allows:"
            raise SampleError("\n".join([heading, *self.bad_samples, note]))
        self.bad_samples.append(sample)
        self.totals[BAD_SAMPLES] += amount
        if comm.is_main_process():
            logger.warning(note)

    def tags(self) -> dict[str, int]:
        return {f"data/{name}": total for name, total in sorted(self.totals.items())}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": dict(self.totals), "bad_samples": list(self.bad_samples)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals = Counter(state["totals"])
        self.bad_samples = list(state["bad_samples"])
