"""Collects one row per step on the training thread.

In a single CPU process, values are numbers from the start and a closed row goes straight to the writer's thread.
Otherwise rows hold tensors and each rank's own figures, and wait for `flush`, which reads and averages them at once.
"""

import numbers
from collections.abc import Callable, Mapping
from time import time
from typing import Any

import numpy as np
import torch

from pimm.utils.events import to_numbers
from pimm.writers.console import Line
from pimm.writers.dispatch import Dispatcher
from pimm.writers.records import Media, Row, Weighted
from pimm.writers.reduce import RowReducer


class LogBuffer:
    """`row` is the open row, which belongs to `step`. Off rank 0 there is no dispatcher."""

    def __init__(self, deferred: bool) -> None:
        self.deferred = deferred
        #: True while a resumed job runs phases again whose output the logs have already.
        self.is_repeating = False
        self.dispatcher: Dispatcher | None = None
        self.offsets: dict[str, int] = {}
        self.step = 1
        self.row: dict[str, Any] = {}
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
        if type(value) is Weighted:
            return (
                Weighted(self.scalar(tag, value.value), value.weight)
                if self.deferred
                else self.scalar(tag, value.value)
            )
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            if hasattr(value, "full_tensor"):
                value = value.full_tensor()
            value = value.detach().int() if value.dtype is torch.bool else value.detach()
            return value.clone() if self.deferred else value.item()
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        shown = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"Cannot log {tag!r}: expected a number or a one-element tensor, got {shown}.")

    def log(self, values: Mapping[str, Any]) -> None:
        for tag, value in values.items():
            self.row[_checked(tag)] = self.scalar(tag, value)

    def add(self, kind: str, tag: str, content: Any, step: int | None) -> None:
        """One `writer.add_*` call."""
        media = Media(kind, _checked(tag), content, self.step if step is None else int(step), self.step)
        if kind == "scalar":
            self._aside = self._aside or {}
            self._aside[tag] = content
        if self.deferred or self.is_repeating:
            self._media.append(media)
        elif self.dispatcher is not None:
            self.dispatcher.put(media)

    def end_line(self, text: str) -> None:
        """Queue the line of the step that has just ended."""
        if self.render is not None and self.dispatcher is not None:
            if self.deferred:
                self._lines.append(Line(self.render, text, self._settled, time()))
            else:
                self.dispatcher.put_line(Line(self.render, text, self.row, time()))
        self.render = None

    def open_row(self, step: int) -> None:
        """Close the open row, unless it is that of `step`."""
        if step == self.step:
            return
        if self.deferred:
            self._closed.append((Row(self.step, self._settled, self._aside, time()), self.row))
            self._settled = {}
        elif (self.row or self._aside) and self.dispatcher is not None:
            self.dispatcher.put(Row(self.step, self.row, self._aside, time()))
        self.step, self.row, self._aside = step, {}, None

    def flush(self, alone: bool = False) -> None:
        """Hand on what waits. All ranks call this at the same step, or else each `alone`, as after a failure."""
        if self.deferred:
            raw = [*(values for _, values in self._closed), self.row]
            targets = [*(row.values for row, _ in self._closed), self._settled]
            for target, values in zip(targets, self._reducer.reduce(raw, alone), strict=True):
                target.update(values)
            self._hand_on([row for row, _ in self._closed])
            self.row.clear()
            self._closed, self._lines, self._media = [], [], []
        if self.dispatcher is not None:
            self.dispatcher.relieve()

    def _hand_on(self, rows: list[Row]) -> None:
        if self.dispatcher is None:
            return
        contents = to_numbers([media.content for media in self._media])
        for media, content in zip(self._media, contents, strict=True):
            self.dispatcher.put(media._replace(content=content))
        for aside in filter(None, [*(row.aside for row in rows), self._aside]):
            aside.update(zip(aside, to_numbers(list(aside.values())), strict=True))
        for row in rows:
            if row.values or row.aside:
                self.dispatcher.put(row)
        for line in self._lines:
            self.dispatcher.put_line(line)

    def discard(self) -> None:
        """Forget the open row."""
        self.row, self._settled, self._aside, self._media = {}, {}, None, []

    def state_dict(self) -> dict[str, Any]:
        """The open row. Call after `flush`."""
        return {"step": self.step, "values": self._settled | self.row, "aside": dict(self._aside or {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discard()
        self.is_repeating = False
        self.step, self._aside = state["step"], dict(state["aside"]) or None
        (self._settled if self.deferred else self.row).update(state["values"])


def _checked(tag: Any) -> str:
    if not isinstance(tag, str) or tag in ("", "step"):
        raise ValueError(f"{tag!r} cannot be a tag. A tag is a string, and 'step' is taken.")
    return tag
