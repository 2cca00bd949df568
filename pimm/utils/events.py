"""Running means that hooks share. Tensors stay on their device until a hook reads them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

_current: list["EventStorage"] = []


def get_event_storage() -> "EventStorage":
    """The storage of the trainer that is running."""
    if not _current:
        raise RuntimeError("get_event_storage() works only while a trainer runs, or inside `with EventStorage():`.")
    return _current[-1]


def is_scalar(value: Any) -> bool:
    """Whether `value` is one real number, in Python, NumPy or torch."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float) or (getattr(value, "size", None) == 1 and value.dtype.kind in "biuf")


def to_numbers(values: Sequence[Any]) -> list[Any]:
    """`values` with each one-element tensor replaced by its number, in one transfer per device and dtype."""
    result = list(values)
    places = defaultdict(list)
    for index, value in enumerate(result):
        if isinstance(value, torch.Tensor):
            if value.numel() == 1:
                places[value.device, value.dtype].append(index)
            else:
                result[index] = value.cpu().double().numpy()
    for indices in places.values():
        numbers = torch.stack([result[index].reshape(()) for index in indices]).tolist()
        for index, number in zip(indices, numbers, strict=True):
            result[index] = number
    return result


class History:
    """The last value (`val`) and the weighted mean (`avg`, which is `total / count`) since the last reset."""

    __slots__ = ("_count", "_pending", "_total", "_val")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._val: Any = 0
        self._total: Any = 0
        self._count: Any = 0
        self._pending: list[Any] = []

    def update(self, value: Any, n: Any = 1) -> None:
        if type(value) is float and type(n) is int and not self._pending:
            self._val = value
            if n:  # A value that counts for nothing may well be NaN.
                self._total = self._total + value * n
                self._count += n
        else:
            # Copied, because the caller may go on to change an array or a tensor in place.
            self._pending += [_snapshot(value), _snapshot(n)]

    def materialize(self) -> "History":
        """Fold in the values that wait. They are added in order, so the sum does not depend on when this happens."""
        if self._pending:
            numbers = to_numbers(self._pending)
            self._pending = []
            for value, n in zip(numbers[::2], numbers[1::2], strict=True):
                self._val = value
                if n:
                    self._total = self._total + value * n
                    self._count += n
        return self

    @property
    def val(self) -> Any:
        return self.materialize()._val

    @property
    def total(self) -> Any:
        return self.materialize()._total

    @property
    def count(self) -> Any:
        return self.materialize()._count

    @property
    def avg(self) -> Any:
        if self._pending:
            self.materialize()
        return self._total / self._count if self._count else 0


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


class EventStorage:
    """One `History` per name. Values are numbers, tensors or NumPy arrays, and belong to this rank."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, History] = defaultdict(History)

    def put_scalar(self, name: str, value: Any, n: Any = 1) -> None:
        self._histories[name].update(value, n)

    def put_scalars(self, **values: Any) -> None:
        for name, value in values.items():
            self.put_scalar(name, value)

    def history(self, name: str) -> History:
        if name not in self._histories:
            raise KeyError(f"Nothing was stored as {name!r}. The storage has: {', '.join(self._histories)}.")
        return self._histories[name]

    def histories(self) -> dict[str, History]:
        return self._histories

    def latest(self) -> dict[str, Any]:
        return {name: history.val for name, history in self._histories.items()}

    def reset_history(self, name: str) -> None:
        self.history(name).reset()

    def reset_histories(self) -> None:
        for history in self._histories.values():
            history.reset()

    def materialize(self) -> None:
        """Convert the tensors that wait, which keeps memory flat."""
        for history in self._histories.values():
            history.materialize()

    def state_dict(self) -> dict[str, Any]:
        return {name: [history.val, history.total, history.count] for name, history in self._histories.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state.items():
            history = self._histories[name]
            history.reset()
            history._val, history._total, history._count = values

    def __enter__(self) -> "EventStorage":
        _current.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.remove(self)


def pooled(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One `EventStorage` state from those of all ranks. It keeps the mean over the ranks, whatever their new number."""
    sums: dict[str, list[Any]] = {}
    for state in states:
        for name, (last, total, count) in state.items():
            entry = sums.setdefault(name, [last, 0, 0])
            entry[1:] = entry[1] + total, entry[2] + count
    return {name: [last, total / len(states), count / len(states)] for name, (last, total, count) in sums.items()}
