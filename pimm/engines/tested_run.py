"""Works out which weights `pimm test` tests, and where its results go."""

import logging
import time
from pathlib import Path
from typing import Any

from torch import nn

from pimm.checkpoint.store import BEST, CheckpointStore
from pimm.checkpoint.weights import find_checkpoint, load_weights, read_weights
from pimm.engines.run_dir import read_record
from pimm.models.builder import MODELS
from pimm.utils import comm
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")


def load_tested_model(cfg: Any) -> nn.Module:
    """`cfg.model` with every weight loaded. It also settles `cfg.save_path`, if that was left open."""
    weight, is_ema = _weight(cfg)
    if cfg.save_path is None:
        is_in_run = weight.parent.name == "model" and _is_run(weight.parent.parent)
        fresh = Path("exp", Path(cfg.filename or "run").stem, comm.broadcast(time.strftime("test-%Y%m%d-%H%M%S")))
        cfg.save_path = str(weight.parent.parent if is_in_run else fresh)
    model = MODELS.build(cfg.model, where="model")
    load_weights(model, read_weights(weight, is_ema, cfg.allow_pickle), strict=True)
    logger.info(f"Testing {'the average in ' if is_ema else ''}{weight}")
    return model


def _weight(cfg: Any) -> tuple[Path, bool]:
    """The checkpoint, and whether to take its average.

    It is `weight`, or else the run that is at `save_path` or holds the config. Of a run, the best checkpoint.
    """
    places = [Path(cfg.save_path).expanduser()] if cfg.save_path else []
    places += [Path(cfg.filename).parent] if cfg.filename else []
    run = next((place for place in places if _is_run(place)), None)
    # A fine-tuning config names the weights that its run started from, which are not the ones to test.
    is_initial = run is not None and "weight" not in cfg._cli_options and _started_from(run, cfg.weight)
    source = run if cfg.weight is None or is_initial else Path(cfg.weight).expanduser()
    if source is None:
        raise ConfigError("There is nothing to test. Pass --options weight=<a checkpoint, or a run's folder>.")
    is_ema = cfg.weight_ema and ("weight_ema" in cfg._cli_options or cfg.weight is None or not is_initial)
    return CheckpointStore(source / "model").named(BEST) or find_checkpoint(source), is_ema


def _is_run(folder: Path) -> bool:
    """pimm's runs have a record. Pointcept's have only their config and their checkpoints."""
    return bool(read_record(folder)) or ((folder / "config.py").is_file() and any(folder.glob("model/model_*.pth")))


def _started_from(run: Path, weight: Any) -> bool:
    if record := read_record(run):
        return record.get("weight") == weight
    return f"weight = {weight!r}" in (run / "config.py").read_text(encoding="utf-8").splitlines()
