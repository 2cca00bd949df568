"""The registries of models and losses."""

from typing import Any, Protocol, runtime_checkable

from torch import nn

from pimm.config import Config
from pimm.utils.errors import ConfigError
from pimm.utils.registry import Registry

MODELS = Registry("models")
LOSSES = Registry("losses")


@runtime_checkable
class TakesRunDefaults(Protocol):
    """A model class whose arguments default to something elsewhere in the run's config, such as the data's encoder."""

    def defaults_from_run(self, cfg: Config) -> dict[str, Any]:
        """A class method that gives those arguments by name."""


@runtime_checkable
class BindsRun(Protocol):
    """A model that reads the run's config once it is built."""

    def bind_run(self, cfg: Config) -> None: ...


def build_model(cfg: Any) -> Any:
    """Build a model, or a part of one, from `dict(type=..., ...)`."""
    return MODELS.build(cfg)


def build_run_model(cfg: Config) -> nn.Module:
    """Build the model of a whole config."""
    defaults = None
    if not MODELS.problems(cfg.model, "model"):
        kind = MODELS.resolve(cfg.model["type"])
        if isinstance(kind, TakesRunDefaults):
            defaults = kind.defaults_from_run(cfg)
    model = MODELS.build(cfg.model, defaults, where="model")
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model: expected a torch.nn.Module, and got a {type(model).__name__}.")
    if isinstance(model, BindsRun):
        model.bind_run(cfg)
    return model
