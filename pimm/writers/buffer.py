"""Collects one row per step on the training thread.

Rows hold tensors and each rank's own values, and wait for `flush`, which reads and averages them all at once.
"""

import numbers
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from time import time
from typing import Any

import numpy as np
import torch

from pimm.parallel.dtensors import whole
from pimm.utils.events import is_scalar, to_numbers
from pimm.writers.console import Line
from pimm.writers.dispatch import Dispatcher
from pimm.writers.records import Media, Row
from pimm.writers.reduce import RowReducer


class LogBuffer:
    """The rows that wait for the next flush. `row` is the open one, of `step`. Off rank 0 there is no dispatcher."""

    def __init__(self) -> None:
        #: True while a resumed job runs phases again whose output the logs have already.
        self.is_repeating = False
        self.dispatcher: Dispatcher | None = None
        self.offsets: dict[str, int] = {}
        self.step = 1
        self.row: dict[str, tuple[Any, Any]] = {}  # Each tag's value and weight.
        #: Set by a hook during a step to have that step's line written.
        self.render: Callable[[str, dict[str, Any]], str] | None = None
        self._settled: dict[str, Any] = {}  # The part of the open row that a flush has already averaged.
        self._aside: dict[str, Any] | None = None
        self._closed: list[tuple[Row, dict[str, Any]]] = []
        self._lines: list[Line] = []
        self._media: list[Media] = []
        self._reducer = RowReducer()

    def scalar(self, tag: str, value: Any) -> Any:
        """`value` in a form that later changes to it cannot reach, without waiting for a device."""
        if type(value) is float or type(value) is int:
            return value
        if isinstance(value, torch.Tensor) and is_scalar(value):
            value = whole(value).detach()
            return value.int() if value.dtype is torch.bool else value.clone()
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        shown = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"Cannot log {tag!r}: expected a number or a one-element tensor, got {shown}.")

    def log(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        """`weight` is this rank's in the mean over the ranks."""
        for tag, value in values.items():
            self.row[_checked(tag)] = (self.scalar(tag, value), weight)

    def add(self, kind: str, tag: str, content: Any, step: int | None) -> None:
        """One `writer.add_*` call."""
        media = Media(kind, _checked(tag), content, self.step if step is None else int(step), self.step)
        if kind == "scalar":
            self._aside = self._aside or {}
            self._aside[tag] = content
        if not self.is_repeating:
            self._media.append(media)
        if kind != "scalar":  # Large, and on the host already.
            self.hand_on_media()

    def end_line(self, text: str) -> None:
        """Queue the line of the step that has just ended."""
        if self.render is not None and self.dispatcher is not None:
            self._lines.append(Line(self.render, text, self._settled, time()))
        self.render = None

    def open_row(self, step: int) -> None:
        """Close the open row, unless it is that of `step`."""
        if step != self.step:
            self._closed.append((Row(self.step, self._settled, self._aside, time()), self.row))
            self.step = step
            self.row = {}
            self._settled = {}
            self._aside = None

    def flush(self, alone: bool = False) -> None:
        """Hand on what waits. All ranks call this at the same step, or else each `alone`, as after a failure."""
        rows = [row for row, _ in self._closed]
        raw = [*(values for _, values in self._closed), self.row]
        targets = [*(row.values for row in rows), self._settled]
        for target, values in zip(targets, self._reducer.reduce(raw, alone), strict=True):
            target.update(values)
        lines = self._lines
        self.row = {}
        self._closed = []
        self._lines = []
        self.hand_on_media()
        if self.dispatcher is None:
            return
        for aside in filter(None, [*(row.aside for row in rows), self._aside]):
            aside.update(zip(aside, to_numbers(list(aside.values())), strict=True))
        for row in rows:
            if row.values or row.aside:
                self.dispatcher.put(row)
        for line in lines:
            self.dispatcher.put_line(line)
        self.dispatcher.relieve()

    def hand_on_media(self) -> None:
        waiting = self._media
        self._media = []
        if self.dispatcher is not None:
            for media, content in zip(waiting, to_numbers([media.content for media in waiting]), strict=True):
                self.dispatcher.put(media._replace(content=content))

    def mark(self) -> Future[dict[str, Any]] | None:
        """Where the files end, once all that has been handed on is durable. None off rank 0."""
        return None if self.dispatcher is None else self.dispatcher.mark()

    def state_dict(self) -> dict[str, Any]:
        """The open row. Call after `flush`."""
        return {"step": self.step, "values": dict(self._settled), "aside": dict(self._aside or {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_repeating = False
        self.row = {}
        self.step = state["step"]
        self._settled = dict(state["values"])
        self._aside = dict(state["aside"]) or None


def _checked(tag: Any) -> str:
    if not isinstance(tag, str) or tag in ("", "step"):
        raise ValueError(f"{tag!r} cannot be a tag. A tag is a string, and 'step' is taken.")
    return tag
