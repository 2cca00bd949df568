"""The keys of `data.replay`, and their checks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pimm.datasets.replay.augment import REPLAY_AUGMENTS, duplicate_batches
from pimm.datasets.replay.cache import DEFAULT_MAX_BYTES, check_sizes
from pimm.datasets.replay.copies import Copier
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError


@dataclass(frozen=True)
class ReplaySettings:
    """The content of `data.replay`."""

    cache_size: int = 32
    concat_size: int = 1
    augment: Any = None
    copies: int | None = None
    max_bytes: float = DEFAULT_MAX_BYTES

    @classmethod
    def of(cls, cfg: Mapping[str, Any], batch_size: int, world_size: int) -> "ReplaySettings":
        if problems := replay_problems(cfg):
            raise ConfigError("\n".join(problems))
        settings = cls(**cfg)
        if batch_size // world_size % settings.concat_size:
            raise ConfigError(
                f"data.replay.concat_size={settings.concat_size} must divide the batch of one rank, which is "
                f"{batch_size // world_size}: batch_size={batch_size} is the size after joining."
            )
        return settings

    def copier(self) -> Copier:
        if self.augment is None:
            return Copier(partial(duplicate_batches, n=1), self.copies)
        entry = _entry(self.augment)
        target = REPLAY_AUGMENTS.resolve(entry["type"])
        if isinstance(target, type):
            return Copier(REPLAY_AUGMENTS.build(entry, where="data.replay.augment"), self.copies)
        arguments = {key: value for key, value in entry.items() if key != "type"}
        return Copier(partial(target, **arguments), self.copies)


def _entry(augment: object) -> Mapping[str, Any]:
    return augment if isinstance(augment, Mapping) else {"type": augment}


def replay_problems(cfg: Mapping[str, Any]) -> list[str]:
    """What is wrong with `data.replay`, found without loading anything."""
    if problems := argument_problems(ReplaySettings, cfg):
        return [f"data.replay: {problem}" for problem in problems]
    settings = ReplaySettings(**cfg)
    try:
        check_sizes(settings.cache_size, settings.concat_size, settings.max_bytes)
        if settings.augment is not None:
            entry = _entry(settings.augment)
            if problems := REPLAY_AUGMENTS.call_problems(entry, "data.replay.augment", ["generator"]):
                return problems
        settings.copier()
    except ValueError as error:
        return [f"data.replay: {error}"]
    return []
