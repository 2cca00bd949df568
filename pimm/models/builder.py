"""The registries of models and losses."""

from typing import Any

from pimm.utils.registry import Registry

MODELS = Registry("models")
LOSSES = Registry("losses")


def build_model(cfg: Any) -> Any:
    """Build a model, or a part of one, from `dict(type=..., ...)`."""
    return MODELS.build(cfg)
