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
    """A bad sample counts once, however many passes meet it."""

    def __init__(self, max_bad_samples: int, ranks: DataRanks) -> None:
        self.max_bad_samples, self.ranks = max_bad_samples, ranks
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
        pending, self.pending = self.pending, []
        if comm.any_rank(bool(pending)):
            events = [event for own in self.ranks.gather(_merged(pending)) for event in own]
            self._add(comm.broadcast(_merged(events)))

    def _add(self, events: Iterable[Event]) -> None:
        for name, amount, note in events:
            if name == BAD_SAMPLES and note:
                if note.partition("\n")[0] in self.bad_samples:
                    continue
                self.bad_samples.append(note.partition("\n")[0])
                if len(self.bad_samples) > self.max_bad_samples:
                    raise SampleError(
                        f"More samples have failed than data.max_bad_samples={self.max_bad_samples} allows:\n"
                        + "\n".join([*self.bad_samples[:-1], note])
                    )
            self.totals[name] += amount
            self._shown[name] += bool(note)
            if note and comm.is_main_process() and (name == BAD_SAMPLES or self._shown[name] <= _NOTES_SHOWN):
                logger.warning(note)

    def tags(self) -> dict[str, int]:
        return {f"data/{name}": total for name, total in sorted(self.totals.items())}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": dict(self.totals), "bad_samples": list(self.bad_samples)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self.bad_samples = Counter(state["totals"]), list(state["bad_samples"])
