"""Makes a process ready for a config: ranks joined, seed drawn, sizes per rank worked out."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from pimm.config import Config, make_config
from pimm.config.check import check_config
from pimm.config.run_record import read_record
from pimm.parallel import Parallel
from pimm.parallel.parallel import enter_device
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import as_path
from pimm.utils.logger import get_root_logger
from pimm.utils.seeding import derive_seed, seed_all


def default_setup(cfg: Config | Mapping[str, Any]) -> Config:
    """Make this process ready for `cfg`, which is completed in place and returned. Calling it again does no harm."""
    get_root_logger()
    if not isinstance(cfg, Config):
        cfg = make_config(cfg)
    check_config(cfg)
    enter_device(cfg)
    _divide_over_ranks(cfg, Parallel(cfg).data_size)
    if cfg.seed is None:
        # A checkpoint has the last word on the seed. The record serves the hooks that read it before one is found.
        record = comm.on_main(read_record, as_path(cfg.save_path)) if cfg.resume and cfg.save_path else {}
        cfg.seed = record["seed"] if "seed" in record else comm.shared_random_seed()
        cfg._drawn.add("seed")
    _configure_torch(cfg)
    seed_all(derive_seed(cfg.seed, "setup"))
    return cfg


def _divide_over_ranks(cfg: Config, ranks: int) -> None:
    if cfg.batch_size % ranks:
        raise ConfigError(
            f"batch_size={cfg.batch_size} is the total over {ranks} ranks, so it must be a multiple of {ranks}."
        )
    cfg.batch_size_per_gpu = cfg.batch_size // ranks
    cfg.num_worker_per_gpu = math.ceil(cfg.num_worker / comm.get_world_size())
    for key in ("batch_size_val", "batch_size_test"):
        cfg[f"{key}_per_gpu"] = math.ceil((cfg[key] or 1) / ranks)


def _configure_torch(cfg: Config) -> None:
    if cfg.matmul_precision is not None:
        torch.set_float32_matmul_precision(cfg.matmul_precision)
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
