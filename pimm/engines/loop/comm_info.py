"""`trainer.comm_info`: what the loop, the model and the hooks tell each other about the current step."""

from collections.abc import Callable
from typing import Any

import torch

from pimm.datasets.loading.batches import MicroBatch
from pimm.engines.hooks.default import METRIC_KEYS, METRIC_VALUE
from pimm.utils.nested import map_leaves
from pimm.utils.torch_compat import edit_count

_FIRST = "input_dict"
_ALL = "micro_batches"
_WATCHED = frozenset((_FIRST, _ALL, *METRIC_KEYS))


class MetricPending(BaseException):
    """A hook has asked for the metric of a validation that is put off until the next job."""


class CommInfo(dict[str, Any]):
    """A dict that notes who reads the step's batches, and counts the reports of the metric.

    Only `input_dict` is on the device from the start. The other micro-batches go there one at a time, as the step
    reaches them, unless someone asks for `micro_batches`. While a validation is postponed, reading its metric raises
    `MetricPending`, which postpones the reader too. pimm's own parts read with `dict.get`, which has no such effect.
    """

    def __init__(self) -> None:
        super().__init__(iter_info="")
        #: How often a metric's value has been set, by `report_metric` or by hand.
        self.metric_reports = 0
        self.is_metric_pending = False
        #: The keys of the batches that have been read since `watch_batches`.
        self.batch_reads: set[str] = set()
        self._contents_at_read: list[Any] = []
        self._first: Any = None
        self._upload: Callable[[Any], Any] | None = None

    def begin_step(self, place_in_round: int, batches: list[MicroBatch], upload: Callable[[Any], Any]) -> None:
        if not batches:  # The step is skipped.
            self["iter"] = place_in_round
            return
        self._first = upload(batches[0].data)
        self._upload = upload
        contents = [batch.data for batch in batches]
        contents[0] = self._first
        dict.update(self, iter=place_in_round, input_dict=self._first, micro_batches=contents)

    def take_line(self) -> str:
        """What hooks have written for the step's line, which then starts anew."""
        text = super().__getitem__("iter_info")
        super().__setitem__("iter_info", "")
        return text

    def batches(self) -> list[Any]:
        """The micro-batches as hooks have left them, wherever they lie."""
        contents = super().__getitem__(_ALL)
        first = super().__getitem__(_FIRST)
        if first is not self._first:  # A hook has replaced it.
            contents[0] = self._first = first
        return contents

    def watch_batches(self) -> None:
        """Begin to note the reads of the batches anew."""
        self.batch_reads.clear()
        self._contents_at_read = []

    def were_batches_edited(self) -> bool:
        """Whether they were changed or replaced since `watch_batches`."""
        return bool(self.batch_reads) and self._contents_at_read != self._contents()

    def call_for_later_batches(self, call: Callable[[int], None]) -> None:
        """Make each further micro-batch the `input_dict` in turn, and call `call` with its number."""
        contents = self.batches()
        self._upload_all()
        for number in range(1, len(contents)):
            super().__setitem__(_FIRST, contents[number])
            call(number)
            contents[number] = super().__getitem__(_FIRST)
        super().__setitem__(_FIRST, self._first)

    def __getitem__(self, key: str) -> Any:
        if key in _WATCHED:
            self._note_read(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        if key in _WATCHED:
            self._note_read(key)
        return super().get(key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in _WATCHED:
            self._note_write(key)
        super().__setitem__(key, value)

    def update(self, *args: Any, **values: Any) -> None:
        for key, value in dict(*args, **values).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict."""
        return dict, (dict(self),)

    def _note_write(self, key: str) -> None:
        if key == METRIC_VALUE:
            self.metric_reports += 1
        elif key not in METRIC_KEYS:
            self._note_read(key)

    def _note_read(self, key: str) -> None:
        if key in METRIC_KEYS:
            if self.is_metric_pending:
                raise MetricPending
        elif _ALL in self:
            if key == _ALL:
                self._upload_all()
            if not self.batch_reads:
                self._contents_at_read = self._contents()
            self.batch_reads.add(key)

    def _upload_all(self) -> None:
        if self._upload is not None:
            contents = super().__getitem__(_ALL)
            contents[1:] = map(self._upload, contents[1:])
            self._upload = None

    def _contents(self) -> list[Any]:
        """Tells any change of the batches that hooks can reach, without reading their values."""
        leaves: list[Any] = []

        def note(leaf: Any) -> Any:
            leaves.append(_Identity(leaf))
            return leaf

        batches = self.batches()
        map_leaves(batches if self._upload is None else batches[:1], note, share=True)
        return leaves


class _Identity:
    """Equal to another that holds the very same object, unless that has been changed in place since."""

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self._edits = edit_count(leaf) if isinstance(leaf, torch.Tensor) else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._leaf is other._leaf and self._edits == other._edits
