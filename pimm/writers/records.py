"""What the buffer hands to the sinks."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(slots=True)
class Row:
    """One step's values, as Python numbers. `aside` came from `writer.add_*`, whose step TensorBoard has kept."""

    step: int
    values: dict[str, Any]
    aside: dict[str, Any] | None
    time: float


class Media(NamedTuple):
    """One `writer.add_*` call. `step` is the caller's, and `row` is the step in whose row it lands."""

    kind: str
    tag: str
    content: Any
    step: int
    row: int


class Sink:
    """A destination. Its methods run on the writer's thread."""

    name = ""

    def write_rows(self, rows: list[Row]) -> None:
        pass

    def write_media(self, media: Media) -> None:
        pass

    def mark(self) -> dict[str, Any]:
        """Make what is written durable, and say where it ends, so that a resume can cut back to here."""
        return {}

    def close(self, failed: bool = False) -> None:
        pass
