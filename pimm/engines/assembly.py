"""Puts a trainer together, in order. Every mistake that can be found here is found before the run's folder is made."""

import weakref
from typing import TYPE_CHECKING, Any

from pimm.config.config import plain
from pimm.datasets.custom import CustomFeed
from pimm.datasets.feed import Feed
from pimm.engines import parallel
from pimm.engines.counters import DataCounters
from pimm.engines.data import passes_per_round
from pimm.engines.defaults import default_setup, pick_device
from pimm.engines.device import Uploader
from pimm.engines.job import Job
from pimm.engines.meetings import Meetings
from pimm.engines.preflight import check_hooks, check_subclass
from pimm.engines.step import Stepper
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.scheduler import ConstantRate
from pimm.utils.seeding import derive_seed, seed_all
from pimm.utils.watchdog import OperationWatchdog
from pimm.writers.buffer import LogBuffer

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase


def assemble(trainer: "TrainerBase", cfg: Any) -> None:
    trainer.cfg = cfg = default_setup(cfg)
    trainer.is_main, trainer.is_distributed = comm.is_main_process(), comm.get_world_size() > 1
    trainer.watchdog = OperationWatchdog(**cfg.watchdog, name="Watchdog")
    trainer.lane = trainer.watchdog.lane()
    try:
        _modify_config(trainer)
        if cfg.weight_ema and cfg.weight is None:  # Not among the config's checks: `pimm test` finds its own weights.
            raise ConfigError("weight_ema=True needs weight, the checkpoint that holds the average.")
        trainer.job = Job(trainer)
        weakref.finalize(trainer, trainer.job.folder.release)
        trainer.meetings = Meetings(trainer)
        trainer.job.locate()
        _build(trainer)
        trainer.register_hooks([])  # Derives the hooks' seeds anew, since a resume may have brought its own seed.
        trainer.calls.run("check_setup", 0)
        check_hooks(trainer.hooks, cfg, saves=trainer.save_policy is not None)
        check_subclass(trainer)
        trainer.job.load()
    except BaseException:
        if hasattr(trainer, "calls"):
            trainer.calls.close(0)
        if hasattr(trainer, "job"):
            trainer.job.release()
        trainer.watchdog.close()
        raise


def _modify_config(trainer: "TrainerBase") -> None:
    cfg = trainer.cfg
    trainer.hooks = []
    trainer.register_hooks(cfg.hooks)
    hooks, seed, wandb = repr(plain(cfg.hooks)), cfg.seed, cfg.use_wandb
    trainer.calls.run("modify_config", 0, cfg)
    if cfg.seed != seed:
        cfg._drawn.discard("seed")
    if wandb != cfg.use_wandb or wandb != cfg.enable_wandb:
        cfg.use_wandb = cfg.enable_wandb = not wandb
    default_setup(cfg)
    if repr(plain(cfg.hooks)) != hooks:
        trainer.calls.close(0)
        trainer.hooks = []
        trainer.register_hooks(cfg.hooks)


def _build(trainer: "TrainerBase") -> None:
    cfg = trainer.cfg
    trainer.device = pick_device(cfg)
    trainer.upload = Uploader(trainer.device)
    seed_all(derive_seed(cfg.seed, "model"))
    trainer.model = parallel.wrap(trainer.build_model(), cfg, trainer.device)
    trainer.module = parallel.unwrap(trainer.model)
    trainer.is_sharded = parallel.mesh_of(trainer.module) is not None
    seed_all(derive_seed(cfg.seed, "loaders"))
    _build_feed(trainer)
    trainer.val_loader = trainer.build_val_loader()
    trainer.optimizer = trainer.build_optimizer()
    trainer.scheduler = trainer.build_scheduler() or ConstantRate(trainer.optimizer)
    scaler = trainer.build_scaler()
    trainer.scaler = scaler if scaler is not None and scaler.is_enabled() else None
    trainer.stepper = Stepper(trainer)
    trainer.counters = DataCounters(cfg.data.get("max_bad_samples", 0))
    trainer.logs = LogBuffer(trainer.is_distributed or trainer.device.type != "cpu" or trainer.stepper.never_waits)
    trainer.writer = trainer.build_writer()


def _build_feed(trainer: "TrainerBase") -> None:
    cfg, loader = trainer.cfg, trainer.build_train_loader()
    accumulation, passes = cfg.gradient_accumulation_steps, passes_per_round(cfg)
    trainer.feed = loader if isinstance(loader, Feed) else CustomFeed(loader, accumulation, passes, cfg.seed)
    # Its length must be the steps in a round, which is not always that of the user's loader.
    trainer.train_loader = loader if accumulation == passes == 1 else trainer.feed
    steps = trainer.comm_info["iter_per_epoch"] = trainer.feed.steps_per_epoch
    if steps == 0:
        raise ConfigError("The training loader is empty.")
    trainer.max_iter = cfg.max_iter
    if cfg.max_iter is not None:
        trainer.total_steps, trainer.max_epoch = cfg.max_iter, steps and -(-cfg.max_iter // steps)
    else:
        trainer.max_epoch = cfg.epoch // passes
        trainer.total_steps = steps and steps * trainer.max_epoch
        if not trainer.feed.is_bounded:
            raise ConfigError(
                "data.replay: how many copies this augment makes is not known. Set max_iter, or data.replay.copies."
            )
