"""How a task applies its trained models to new inputs, for `pimm predict` and `pimm.load_predictor`."""

import argparse
from typing import Any

from pimm.config import Config
from pimm.config.load import Options
from pimm.config.run_record import is_run
from pimm.evaluation.choice import is_export
from pimm.evaluation.trained import TrainedModel
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, PathLike, as_path
from pimm.utils.fs.outputs import OutputFolder
from pimm.utils.records import recording
from pimm.utils.registry import Registry, type_name

PREDICTORS = Registry("predictors")


class Predictor:
    """The base of a task's predictor. A subclass is also callable, with whatever inputs suit its task."""

    def __init__(self, trained: TrainedModel) -> None:
        """Build the model. What the run has recorded is at hand through `pimm.utils.records`."""

    @classmethod
    def serves(cls, trained: TrainedModel) -> bool:
        """Whether it is the predictor of this model. It goes by the config and the records, and builds nothing."""
        raise NotImplementedError

    @classmethod
    def open_export(cls, folder: AnyPath) -> "Predictor | None":
        """A predictor of a folder in the format of the task's own library. None for any other folder."""
        return None

    @classmethod
    def export_config(cls, cfg: Config) -> dict[str, Any]:
        """The keys of the run's config that an export needs in order to predict."""
        return {"model": cfg.model, "seed": cfg.seed}

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        """Add the task's own flags to `pimm predict`."""

    def predict_files(self, inputs: list[AnyPath], output: OutputFolder, args: argparse.Namespace) -> int:
        """Write a result for each input, and return the exit status. All ranks call this together."""
        raise NotImplementedError


def predictor_class(trained: TrainedModel) -> type[Predictor] | None:
    """Of those that serve the model, the most specific."""
    serving = [kind for kind in PREDICTORS.module_dict.values() if kind.serves(trained)]
    return max(serving, key=lambda kind: len(kind.__mro__), default=None)


def has_loaded_predictor(trained: TrainedModel) -> bool:
    """Whether a task that is imported already serves the model."""
    return any(kind.serves(trained) for kind in PREDICTORS.imported_entries())


def open_library_export(path: PathLike) -> Predictor | None:
    """The predictor of a folder that is neither a run nor in pimm's own format."""
    folder = as_path(path)
    if not folder.is_dir() or is_run(folder) or is_export(folder):
        return None
    for kind in PREDICTORS.module_dict.values():
        if (predictor := kind.open_export(folder)) is not None:
            return predictor
    return None


def require_predictor_class(trained: TrainedModel) -> type[Predictor]:
    kind = predictor_class(trained)
    if kind is None:
        raise ConfigError(
            f"No task predicts with this run's {type_name(trained.cfg.model)}. "
            "To fine-tune it, train with weight=RUN. For its weights, use pimm export RUN weights.safetensors."
        )
    return kind


def load_predictor(
    path: PathLike,
    options: Options = None,
    weights: str | None = None,
    ema: bool | None = None,
    trust_code: bool = False,
) -> Any:
    """The predictor of a run's folder, a checkpoint in one, or an export. Call it with the task's inputs.

    Args:
        options: Overrides of the run's config, as a dict or as `KEY=VALUE` strings.
        weights: "best" or "last". None takes the run's result.
        ema: Whether to take the averaged weights. None does as the run's result.
        trust_code: Lets it import what someone else's run names.
    """
    if (predictor := open_library_export(path)) is not None:
        refuse_run_settings(path, options, weights, ema)
        return predictor
    trained = TrainedModel.open(path, options, weights, ema, trust_code)
    with recording(trained.records):
        return require_predictor_class(trained)(trained)


def refuse_run_settings(path: PathLike, options: Options, weights: str | None, ema: bool | None) -> None:
    if options or weights is not None or ema is not None:
        raise ConfigError(f"{path} is an export, with one set of weights and no config to override.")
