"""Works out which weights `pimm test` tests, and where its results go."""

import hashlib
import logging
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from pimm.config import Config
from pimm.config.run_record import CONFIG, RECORD, is_run, read_record, run_of
from pimm.engines.run.metadata import started_from
from pimm.engines.run.mirror import local_files, upload_files
from pimm.evaluation.choice import ChosenWeights, choose_weights
from pimm.evaluation.trained import TrainedModel, records_of
from pimm.utils import comm
from pimm.utils.errors import ConfigError, StorageError
from pimm.utils.fs import AnyPath, RemotePath, as_path, list_files, write_atomically
from pimm.utils.fs.cache import cache_dir

logger = logging.getLogger("pimm")

RESULTS = "result"
# Marks a folder of results as pimm's, also where a test was cut off.
_MARKER = ".pimm-test"


def tested_weights(cfg: Config, weights: str | None = None, ema: bool | None = None) -> ChosenWeights:
    """Those of `weight`, or else the result of the run that is at `save_path` or holds the config."""
    run = _run_beside(cfg)
    # A fine-tuning config names the weights that its run started from, which are not the ones to test.
    is_initial = run is not None and "weight" not in cfg._cli_options and _started_from(run, cfg.weight)
    source = run if cfg.weight is None or is_initial else cfg.weight
    if source is None:
        raise ConfigError("There is nothing to test. Name a run's folder, or pass --options weight=<a checkpoint>.")
    is_ema_set = "weight_ema" in cfg._cli_options or (cfg.weight_ema and not is_initial)
    if ema is None and is_ema_set:
        ema = cfg.weight_ema
    return choose_weights(source, weights, ema)


def settle_destination(cfg: Config, chosen: ChosenWeights) -> None:
    """Set `save_path`, if it is None, to the run of the tested weights or to a new folder."""
    if cfg.save_path is not None:
        return
    run = run_of(chosen.checkpoint)
    if run is None or not is_run(run):
        run = Path("exp", Path(cfg.filename or "run").stem, comm.broadcast(time.strftime("test-%Y%m%d-%H%M%S")))
    cfg.save_path = str(run)


def load_tested_model(cfg: Config) -> nn.Module:
    """`cfg.model` on the device, with every weight loaded. It completes `cfg` with its run's records and folder."""
    chosen = tested_weights(cfg)
    settle_destination(cfg, chosen)
    cfg._records.update(records_of(chosen.checkpoint))
    model = TrainedModel(cfg, cfg._records, chosen).build_model()
    logger.info(f"Testing {chosen}")
    return model


def claim_results(save_path: str, overwrite: bool) -> None:
    """Refuse a folder of results that is not pimm's."""
    folder = as_path(save_path)
    results = folder / RESULTS
    is_ours = (folder / RECORD).is_file() or (results / _MARKER).is_file()
    if not is_ours and not overwrite and list_files(results, recursive=True):
        raise ConfigError(
            f"{results} holds files that pimm test did not write, and may replace. "
            "Name another folder with --options save_path=..., or pass --overwrite."
        )
    if not is_ours and isinstance(results, Path):
        write_atomically(results / _MARKER, b"")


@contextmanager
def uploading_results(cfg: Config) -> Iterator[None]:
    """Within the block `cfg.save_path` is local. If it was a URL, what is written there is then uploaded to it."""
    url = cfg.save_path and as_path(cfg.save_path)
    if not isinstance(url, RemotePath):
        yield
        return
    home = cache_dir("results", hashlib.blake2b(ascii(url.url).encode(), digest_size=8).hexdigest())
    folder = home / comm.broadcast(secrets.token_hex(4))
    cfg.save_path = str(folder)
    try:
        yield
    finally:
        cfg.save_path = str(url)
    comm.synchronize()
    if comm.get_local_rank() == 0 and folder.is_dir():
        folder.rename(home / f"unsent-{time.time_ns()}")
        _upload_unsent(home, url)
    comm.synchronize()
    logger.info(f"The results were moved to {url / RESULTS}")


def _upload_unsent(home: Path, url: RemotePath) -> None:
    """Oldest first, so that the results of an earlier test whose upload failed give way to this one's."""
    for folder in sorted(home.glob("unsent-*")):
        try:
            upload_files(folder, url, local_files(folder))
        except StorageError as error:
            raise StorageError(f"The results stay in {home}, and the next test uploads them: {error}") from error
        shutil.rmtree(folder, ignore_errors=True)


def _run_beside(cfg: Config) -> AnyPath | None:
    places = []
    if cfg.save_path:
        places.append(as_path(cfg.save_path))
    if cfg.filename:
        places.append(as_path(cfg.filename).parent)
    return next(filter(is_run, places), None)


def _started_from(run: AnyPath, weight: str | None) -> bool:
    if record := read_record(run):
        return started_from(record, weight)
    return f"weight = {weight!r}" in (run / CONFIG).read_bytes().decode().splitlines()  # One of Pointcept's runs.
