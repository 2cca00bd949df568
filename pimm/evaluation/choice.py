"""The one answer to "which weights?": a run's result, unless the user names others."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from pimm.checkpoint.files import read_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.remote_store import open_store
from pimm.checkpoint.store import BEST, state_file
from pimm.checkpoint.weights import find_checkpoint
from pimm.config.run_record import RECORD, is_run, read_record, run_of
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, PathLike, as_path

logger = logging.getLogger("pimm")

#: The two files of a folder that `pimm export` writes for a model that has no format of its own.
EXPORT_FILE = "pimm.json"
EXPORT_WEIGHTS = "model.safetensors"


class ChosenWeights(NamedTuple):
    checkpoint: AnyPath
    is_ema: bool = False
    #: "best" or "last" of a run. None for a checkpoint that was named.
    kind: str | None = None
    #: The step of a best checkpoint, where that is known.
    step: int | None = None

    def __str__(self) -> str:
        words = [self.kind, "averaged" if self.is_ema else "live"]
        when = "" if self.step is None else f", of step {self.step}"
        return f"{self.checkpoint} (the {', '.join(filter(None, words))} weights{when})"


def choose_weights(source: PathLike, weights: str | None = None, ema: bool | None = None) -> ChosenWeights:
    """The weights that a run's folder, a checkpoint or an export stands for.

    `weights` is "best" or "last". It and `ema` overrule what the run has recorded as its result.
    """
    path = as_path(source)
    if is_run(path):
        return _of_run(path, weights, ema)
    if weights is not None:
        raise ConfigError(f"--weights {weights} chooses among a run's checkpoints, and {path} is no run's folder.")
    if is_export(path):
        if ema is not None:
            raise ConfigError(f"The export {path} holds one set of weights. Choose the average when you export.")
        return ChosenWeights(path / EXPORT_WEIGHTS)
    checkpoint = find_checkpoint(path)
    if ema is None:
        ema = _is_averaged(record_of(checkpoint))
    return ChosenWeights(checkpoint, ema)


def is_export(folder: AnyPath) -> bool:
    return (folder / EXPORT_FILE).is_file()


def record_of(checkpoint: AnyPath) -> dict[str, Any]:
    """The record of the run in whose folder a checkpoint lies. If `run.json` is damaged, the checkpoint's own."""
    run = run_of(checkpoint)
    if run is None or not (run / RECORD).is_file():
        return {}
    return read_record(run) or decode(read_file(state_file(checkpoint), mmap=True).get("run", {}))


def _of_run(run: AnyPath, weights: str | None, ema: bool | None) -> ChosenWeights:
    best = open_store(run / "model").named(BEST)
    if weights == "best" and best is None:
        raise ConfigError(f"{run} has no best checkpoint, since no evaluator chose one. Use --weights last.")
    record = read_record(run) or record_of(best or find_checkpoint(run))
    if record.get("status", "finished") != "finished":
        logger.info(f"The run {run} has not finished. Its status is {record['status']!r}.")
    if ema is None:
        ema = _is_averaged(record)
    if weights is None:
        weights = record.get("result", {}).get("weights", "best")
    if weights == "best" and best is not None:
        return ChosenWeights(best, ema, "best", _best_step(record))
    return ChosenWeights(find_checkpoint(run), ema, "last")


def _best_step(record: Mapping[str, Any]) -> int | None:
    if record.get("status") == "running":  # The record may lag behind the checkpoints.
        return None
    return (record.get("best") or {}).get("step")


def _is_averaged(record: Mapping[str, Any]) -> bool:
    if "result" in record:
        return record["result"]["ema"]
    config = record.get("config", {})  # Before format 3 it shows only in the hooks' arguments.
    hooks = [
        key.removesuffix(".is_ema") for key, value in config.items() if key.endswith(".is_ema") and value == "True"
    ]
    return any(config.get(f"{hook}.select_best") != "False" for hook in hooks)
