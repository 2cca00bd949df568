"""Works out which weights `pimm test` tests, and where its results go."""

import logging
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from torch import nn

from pimm.checkpoint.remote_store import open_store
from pimm.checkpoint.store import BEST
from pimm.checkpoint.weights import find_checkpoint, load_weights, read_weights
from pimm.engines.run.folder import read_record
from pimm.engines.run.mirror import local_files, upload_files
from pimm.models.builder import build_run_model
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, RemotePath, as_path, list_files
from pimm.utils.fs.cache import cache_dir

logger = logging.getLogger("pimm")


def load_tested_model(cfg: Any) -> nn.Module:
    """`cfg.model` with every weight loaded. It also sets `cfg.save_path`, if that is None."""
    weight, is_ema = _weight(cfg)
    if cfg.save_path is None:
        is_in_run = weight.parent.name == "model" and _is_run(weight.parent.parent)
        fresh = Path("exp", Path(cfg.filename or "run").stem, comm.broadcast(time.strftime("test-%Y%m%d-%H%M%S")))
        cfg.save_path = str(weight.parent.parent if is_in_run else fresh)
    model = build_run_model(cfg)
    load_weights(model, read_weights(weight, is_ema, cfg.allow_pickle), strict=True)
    logger.info(f"Testing {'the average in ' if is_ema else ''}{weight}")
    return model


@contextmanager
def uploading_results(cfg: Any) -> Iterator[None]:
    """Within the block `cfg.save_path` is local. If it was a URL, what is written there is then uploaded to it."""
    url = cfg.save_path and as_path(cfg.save_path)
    if not isinstance(url, RemotePath):
        yield
        return
    folder = cache_dir("results", comm.broadcast(secrets.token_hex(4)))
    cfg.save_path = str(folder)
    try:
        yield
    finally:
        cfg.save_path = str(url)
    comm.synchronize()
    if comm.get_local_rank() == 0:
        upload_files(folder, url, local_files(folder))
    comm.synchronize()
    shutil.rmtree(folder, ignore_errors=True)
    logger.info(f"The results were moved to {url / 'result'}")


def _weight(cfg: Any) -> tuple[AnyPath, bool]:
    """The checkpoint, and whether to take its average.

    It is `weight`, or else the run that is at `save_path` or holds the config. Of a run, the best checkpoint.
    """
    places = [as_path(cfg.save_path)] if cfg.save_path else []
    places += [as_path(cfg.filename).parent] if cfg.filename else []
    run = next((place for place in places if _is_run(place)), None)
    # A fine-tuning config names the weights that its run started from, which are not the ones to test.
    is_initial = run is not None and "weight" not in cfg._cli_options and _started_from(run, cfg.weight)
    source = run if cfg.weight is None or is_initial else as_path(cfg.weight)
    if source is None:
        raise ConfigError("There is nothing to test. Pass --options weight=<a checkpoint, or a run's folder>.")
    is_ema = cfg.weight_ema and ("weight_ema" in cfg._cli_options or cfg.weight is None or not is_initial)
    return open_store(source / "model").named(BEST) or find_checkpoint(source), is_ema


def _is_run(folder: AnyPath) -> bool:
    """pimm's runs have a record. Pointcept's have only their config and their checkpoints."""
    return bool(read_record(folder)) or ((folder / "config.py").is_file() and _has_weights(folder))


def _has_weights(folder: AnyPath) -> bool:
    return any(fnmatch(file, "*/model/model_*.pth") for file in list_files(folder / "model"))


def _started_from(run: AnyPath, weight: Any) -> bool:
    if record := read_record(run):
        return record.get("weight") == weight
    return f"weight = {weight!r}" in (run / "config.py").read_bytes().decode().splitlines()
