"""The registries of models and losses."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from pimm.utils.registry import Registry

MODELS = Registry("models")
LOSSES = Registry("losses")


def build_model(cfg: Any) -> Any:
    """Build a model, or a part of one, from `dict(type=..., ...)`."""
    return MODELS.build(cfg)


@runtime_checkable
class TakesRunDefaults(Protocol):
    """A model class whose arguments default to something elsewhere in the run's config, such as the data's encoder."""

    def defaults_from_run(self, cfg: Any) -> dict[str, Any]:
        """A class method that gives those arguments by name."""


def build_run_model(cfg: Any) -> Any:
    """Build the model of a whole config."""
    has_type = isinstance(cfg.model, Mapping) and not MODELS.problems(cfg.model, "model")
    kind = MODELS.resolve(cfg.model["type"]) if has_type else None
    defaults = kind.defaults_from_run(cfg) if isinstance(kind, TakesRunDefaults) else None
    return MODELS.build(cfg.model, defaults, where="model")
