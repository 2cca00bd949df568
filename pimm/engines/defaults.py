"""From a command line to a config that is ready to train: ranks joined, seed drawn, sizes per rank worked out."""

import argparse
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pimm.config import Config, load_config, make_config
from pimm.config.arguments import add_config_arguments, add_launch_arguments
from pimm.config.check import check_config
from pimm.engines.folder import read_record
from pimm.engines.preflight import component_problems
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import get_root_logger
from pimm.utils.process import exit_with_parent
from pimm.utils.seeding import derive_seed, seed_all, track_device


def default_argument_parser(epilog: str | None = None) -> argparse.ArgumentParser:
    """The flags of `pimm train`, for a script of your own."""
    parser = argparse.ArgumentParser(epilog=epilog)
    add_config_arguments(parser)
    add_launch_arguments(parser)
    return parser


def default_config_parser(file_path: str, options: Any = None) -> Config:
    """`load_config`, and then a check of each component's type and arguments."""
    get_root_logger()
    cfg = load_config(file_path, options)
    check_components(cfg)
    return cfg


def check_components(cfg: Config) -> None:
    """Raise a `ConfigError` that lists every missing key, unknown type and unknown argument."""
    check_config(cfg)
    if problems := component_problems(cfg):
        raise ConfigError("\n".join(problems))


def pick_device(cfg: Any) -> torch.device:
    """This rank's device."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if cfg.device == "auto" else cfg.device)
    except RuntimeError:
        raise ConfigError(f"device={cfg.device!r} must be 'auto' or one of torch's, such as 'cpu' or 'cuda'.") from None
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            count = torch.cuda.device_count()
            raise ConfigError(f"device={cfg.device!r} needs GPU {index}, and {count} are visible. Set device=cpu.")
        return torch.device("cuda", index)
    if device.type != "cpu" and getattr(torch.accelerator.current_accelerator(True), "type", None) != device.type:
        raise ConfigError(f"device={cfg.device!r} is not available here. Set device=auto.")
    return device


def default_setup(cfg: Any) -> Config:
    """Make this process ready for `cfg`, which is completed in place and returned. Calling it again does no harm."""
    get_root_logger()
    if not isinstance(cfg, Config):
        cfg = make_config(cfg)
    check_config(cfg)
    device = pick_device(cfg)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _join_ranks(device, cfg.dist_timeout)
    _divide_over_ranks(cfg, comm.get_world_size())
    if cfg.seed is None:
        # A checkpoint has the last word on the seed. The record serves the hooks that read it before one is found.
        record = comm.on_main(read_record, Path(cfg.save_path)) if cfg.resume and cfg.save_path else {}
        cfg.seed = record["seed"] if "seed" in record else comm.shared_random_seed()
        cfg._drawn.add("seed")
    _configure_torch(cfg)
    track_device(device)
    seed_all(derive_seed(cfg.seed, "setup"))
    return cfg


def _join_ranks(device: torch.device, timeout: float) -> None:
    if dist.is_initialized():
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get("PIMM_LAUNCHER_PID", os.getppid())))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
        comm.host_group(timeout)


def _divide_over_ranks(cfg: Config, ranks: int) -> None:
    if cfg.batch_size % ranks:
        raise ConfigError(
            f"batch_size={cfg.batch_size} is the total over {ranks} ranks, so it must be a multiple of {ranks}."
        )
    cfg.batch_size_per_gpu = cfg.batch_size // ranks
    for key in ("batch_size_val", "batch_size_test", "num_worker"):
        cfg[f"{key}_per_gpu"] = 1 if cfg[key] is None else -(-cfg[key] // ranks)


def _configure_torch(cfg: Config) -> None:
    if cfg.matmul_precision is not None:
        torch.set_float32_matmul_precision(cfg.matmul_precision)
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
