"""Turns the `KEY=A,B` words of `--grid` into runs, each with a name that stays the same from one call to the next."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from pimm.config.options import parse_options, split_commas
from pimm.config.runtime import PER_JOB
from pimm.utils.errors import ConfigError

_LONGEST_NAME = 120


class GridPoint(NamedTuple):
    """`values` has each key's value as it was typed."""

    name: str
    values: dict[str, str]

    @property
    def options(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]


def expand_grid(words: Sequence[str], fixed: Sequence[str] = ()) -> list[GridPoint]:
    """Every combination, the last key changing fastest. `fixed` are the words of `--options`."""
    axes: dict[str, list[str]] = {}
    taken = {key.lstrip("+") for key in parse_options(fixed)}
    for word in words:
        key, _, text = (part.strip() for part in word.partition("="))
        values = [value.strip() for value in split_commas(text) or [""]]
        if not key or not all(values):
            raise ConfigError(
                f"--grid {word!r} must be KEY=A,B,... Put a value that has commas in [brackets] or quotes."
            )
        if key.lstrip("+") in taken:
            raise ConfigError(f"{key} is given twice, in --grid or --options.")
        if key in PER_JOB:
            raise ConfigError(f"--grid {key} says where or how a job runs, so it cannot be swept. Put it in --options.")
        if len({_spelling(key, value) for value in values}) < len(values):
            raise ConfigError(f"--grid {word} has one value twice.")
        axes[key] = values
        taken.add(key.lstrip("+"))
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return [GridPoint(_name(values), values) for values in points]


def _spelling(key: str, value: str) -> str:
    """The same for 1e-3 and 0.001."""
    return str(parse_options([f"{key}={value}"])[key])


def _name(values: dict[str, str]) -> str:
    exact = ",".join(sorted(f"{key.lstrip('+')}={_spelling(key, value)}" for key, value in values.items()))
    name = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return name if name == exact else f"{name}-{hashlib.blake2b(ascii(exact).encode(), digest_size=4).hexdigest()}"
