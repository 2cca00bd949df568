"""`trainer.comm_info`: what the loop, the model and the hooks tell each other about the current step."""

from collections.abc import Callable
from typing import Any

from pimm.datasets.loading.batches import MicroBatch
from pimm.utils.watchdog import PhaseTimer

_BATCH_KEYS = ("input_dict", "micro_batches")


class CommInfo(dict[str, Any]):
    """A dict that notes who reads the step's batches.

    Only `input_dict` is on the device from the start. The other micro-batches go there one at a time, as the step
    reaches them, unless someone asks for `micro_batches`.
    """

    def __init__(self, timer: PhaseTimer) -> None:
        super().__init__(iter_info="")
        #: (the timer's label at the time, key).
        self.reads: set[tuple[str | None, str]] = set()
        self._timer = timer
        self._first: Any = None
        self._upload: Callable[[Any], Any] | None = None

    def begin_step(self, batches: list[MicroBatch], upload: Callable[[Any], Any]) -> None:
        self._first, self._upload = upload(batches[0].data), upload
        self.update(input_dict=self._first, micro_batches=[self._first, *(batch.data for batch in batches[1:])])

    def batches(self) -> list[Any]:
        """The micro-batches as hooks have left them, wherever they lie."""
        self.reads.add((self._timer.current[0], "micro_batches"))
        first, batches = super().__getitem__("input_dict"), super().__getitem__("micro_batches")
        if first is not self._first:  # A hook has replaced it.
            batches[0] = first
        return batches

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if key in _BATCH_KEYS:
            self.reads.add((self._timer.current[0], key))
            if key == "micro_batches" and self._upload is not None:
                value[1:], self._upload = map(self._upload, value[1:]), None
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict."""
        return dict, (dict(self),)
