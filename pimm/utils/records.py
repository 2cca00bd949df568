"""Values that a run works out once and then keeps, such as a base model's revision or a dataset's classes.

They are stored in `run.json`, in each checkpoint and in an export. Every later job and command gets the stored value,
whatever has changed on the disk or the Hub since.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

#: JSON values by name.
Records = dict[str, Any]

_current: ContextVar[Records | None] = ContextVar("records", default=None)


@contextmanager
def recording(records: Records) -> Iterator[None]:
    """Within the block, `remember` reads from `records` and adds to it."""
    token = _current.set(records)
    try:
        yield
    finally:
        _current.reset(token)


def remember(name: str, find: Callable[[], Any]) -> Any:
    """The value that the run has recorded as `name`. If there is none, `find()` is recorded and returned.

    The value goes through JSON, so tuples come back as lists and keys as strings. Outside a run nothing is kept.
    `find` must give the same value on every rank.
    """
    records = _current.get()
    if records is None:
        records = {}
    if name not in records:
        records[name] = json.loads(json.dumps(find(), allow_nan=False))
    return records[name]


def current_records() -> Records:
    """All that the run has recorded so far."""
    return _current.get() or {}


def recalled(name: str) -> Any:
    """The value that the run has recorded as `name`, or None."""
    return (_current.get() or {}).get(name)
