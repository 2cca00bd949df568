"""Builds a trainer's parts, in order, and opens and closes its job. The loop that uses them is in `train.py`."""

import logging
import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from pimm.checkpoint.store import BEST
from pimm.config.config import plain
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.custom import CustomFeed
from pimm.datasets.loading.feed import Feed
from pimm.engines.build import data, summary
from pimm.engines.build.optimization import Optimization
from pimm.engines.build.overruled import report_skipped, warn_of_overruled
from pimm.engines.build.setup import default_setup
from pimm.engines.build.usage import Usage, check_choosers, check_own_loader
from pimm.engines.hooks.builder import build_hooks
from pimm.engines.loop.best import BestMetric
from pimm.engines.loop.comm_info import CommInfo
from pimm.engines.loop.counters import DataCounters
from pimm.engines.loop.hook_runner import HookCalls
from pimm.engines.loop.progress import StepResult, TrainState
from pimm.engines.loop.run_log import RunLog
from pimm.engines.loop.services import TrainerServices
from pimm.engines.loop.signals import Stopped, StopSignals
from pimm.engines.loop.sync import SyncSchedule
from pimm.engines.run import metadata as facts
from pimm.engines.run.checkpointer import Checkpointer, Weights
from pimm.engines.run.remote import run_dir_of
from pimm.engines.run.resume import find_resume, load_initial_weights
from pimm.engines.step.stepper import Stepper
from pimm.optim.optimizers import build_optimizer
from pimm.optim.schedulers import ConstantRate, build_scheduler
from pimm.parallel import Parallel
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import EventStorage
from pimm.utils.logger import get_root_logger
from pimm.utils.seeding import derive_seed, seed_all
from pimm.utils.watchdog import OperationWatchdog
from pimm.writers.buffer import LogBuffer
from pimm.writers.writer import Writer

logger = logging.getLogger("pimm")


class TrainerParts(TrainerServices):
    """Every mistake that can be found while building is found before the run's folder is made."""

    def __init__(self, cfg: Any) -> None:
        self.cfg, self.logger = default_setup(cfg), get_root_logger()
        self.state, self.optimization, self.storage, self.logs = (
            TrainState(),
            Optimization(),
            EventStorage(),
            LogBuffer(),
        )
        self.step_data, self.step_result, self.weight_rules = Step([]), StepResult(), []
        self.parallel, self.usage = Parallel(self.cfg), Usage(self.cfg, type(self).__name__)
        self.signals = StopSignals()
        self.watchdog = watchdog = OperationWatchdog(**self.cfg.watchdog, name="Watchdog")
        self.timer = watchdog.timer()
        self.sync = SyncSchedule(self.signals.received, lambda: summary.slowdown_by_data(watchdog.timings))
        self.comm_info = CommInfo(self.timer)
        self.best = BestMetric(self.comm_info)
        self.hooks, self.calls = [], HookCalls(self.timer)
        with ExitStack() as undo:
            undo.callback(self.watchdog.close)
            undo.callback(self.calls.close, 0)
            self._modify_config()
            self.run_dir = run_dir_of(self.cfg)
            undo.callback(weakref.finalize(self, self.run_dir.release))
            self.run_dir.claim()
            self.resume = find_resume(self.cfg, self.run_dir.earlier, self.cfg.save_path and self.run_dir.location)
            facts.inherit(self.cfg, self.run_dir.earlier | (self.resume.facts if self.resume else {}))
            self._build()
            self._load()
            undo.pop_all()

    def register_hooks(self, hooks: Iterable[Any]) -> None:
        """Append hooks, built or as `dict(type=...)`."""
        for hook in build_hooks(hooks):
            hook.trainer = self  # type: ignore[assignment]
            self.hooks.append(hook)
        self.calls.set_hooks(self.hooks, self.cfg.seed, self.parallel.data_rank)
        self.watchdog.unwatched_labels = self.calls.unwatched_labels()

    def _modify_config(self) -> None:
        cfg = self.cfg
        self.register_hooks(cfg.hooks)
        hooks, seed, wandb = repr(plain(cfg.hooks)), cfg.seed, cfg.use_wandb
        self.calls.run("modify_config", 0, cfg)
        if cfg.seed != seed:
            cfg._drawn.discard("seed")
        if wandb != cfg.use_wandb or wandb != cfg.enable_wandb:
            cfg.use_wandb = cfg.enable_wandb = not wandb
        self.parallel = Parallel(default_setup(cfg))
        if repr(plain(cfg.hooks)) != hooks:
            self.calls.close(0)
            self.hooks = []
            self.register_hooks(cfg.hooks)
        if cfg.weight_ema and cfg.weight is None:  # Not among the config's checks: `pimm test` finds its own weights.
            raise ConfigError("weight_ema=True needs weight, the checkpoint that holds the average.")

    def _build(self) -> None:
        cfg, ranks = self.cfg, self.parallel.data
        seed_all(derive_seed(cfg.seed, "model"))
        self.parallel.build(self.build_model)
        seed_all(derive_seed(cfg.seed, "loaders"))
        self._build_feed()
        self.val_loader = self.build_val_loader()
        self.optimizer = self.build_optimizer()
        self.scheduler = self.build_scheduler() or ConstantRate(self.optimizer)
        self.scaler = scaler if (scaler := self.build_scaler()) is not None and scaler.is_enabled() else None
        self.stepper = Stepper(cfg, self.parallel, self.optimization, self.state, self.signals.received)
        self.counters = DataCounters(cfg.data.get("max_bad_samples", 0), ranks)
        self.writer = self.build_writer()
        parts: dict[str, Any] = {
            "progress": self.state,
            "state_dict": Weights(self.module),
            "metric": self.best,
            "stepper": self.stepper,
            "counters": self.counters,
            "loader": self.feed,
            "optimization": self.optimization,
            "storage": self.storage,
            "open_row": self.logs,
            "hooks": self.calls,
        }
        self.checkpointer = Checkpointer(parts, ranks)
        self.register_hooks([])  # Derives the hooks' seeds anew, since a resume may have brought its own seed.
        self.calls.run("check_setup", 0)
        check_choosers(self.hooks)
        warn_of_overruled(cfg, self.module, self.optimizer)
        self.usage.check_results(self.hooks, self.save_policy is not None, None)

    def _build_feed(self) -> None:
        cfg, loader = self.cfg, self.build_train_loader()
        batching = data.batching_of(cfg, self.parallel)
        self.feed = loader if isinstance(loader, Feed) else CustomFeed(loader, batching)
        if not isinstance(loader, Feed):
            check_own_loader(cfg, type(self).__name__)
        # Its length must be the steps in a round, which is not always that of the user's loader.
        self.train_loader = self._given_loader = loader if batching.accumulation == batching.passes == 1 else self.feed
        self.watchdog.details["loading"] = self.feed.whereabouts
        self.comm_info["iter_per_epoch"] = self.feed.steps_per_epoch
        if self.feed.steps_per_epoch == 0:
            raise ConfigError("The training loader is empty.")
        if cfg.max_iter is None and not self.feed.is_bounded:
            raise ConfigError(
                "data.replay: how many copies this augment makes is not known. Set max_iter, or data.replay.copies."
            )
        self.state.plan(cfg.max_iter, cfg.epoch // batching.passes, self.feed.steps_per_epoch)

    # A resume restores the parts in three stages, since the hooks' `before_train` and `before_epoch` run again.

    def _load(self) -> None:
        """The weights and the position."""
        cfg, resume = self.cfg, self.resume
        self._written_config = facts.config_to_write(cfg, resume.facts if resume else None)
        signature = self.feed.signature() | {"optimizer_type": type(self.optimizer).__name__}
        self.facts = facts.describe(self._written_config, self.parallel, signature, list(self.calls.hooks))
        if resume is not None:
            self.facts["run_id"] = resume.facts.get("run_id")
            resume.check(self.facts)
            resume.read(self.module, self.feed.steps_per_epoch)
            self.checkpointer.restore(
                resume.content, ["state_dict", "progress", "metric", "stepper", "counters", "loader"]
            )
            self.start_epoch, self.start_iter = self.epoch, self.state.steps_in_round
            if cfg.test_only and cfg.resume is True and self.run_dir.earlier.get("step", 0) > self.global_step:
                raise ConfigError(
                    f"test_only=True would rewind the run in {self.run_dir.location} to step {self.global_step}. "
                    "Use pimm test, or name another save_path."
                )
        elif cfg.weight is not None:
            load_initial_weights(cfg, self.module, self.weight_rules)

    def _restore_optimizer(self) -> None:
        """After `before_train`, in which hooks may have regrouped the parameters."""
        if self.resume is not None:
            self.optimization.rebuilds_schedule = self.resume.rebuilds_schedule
            self.resume.match_parameters(self.module, self.optimizer)
            self.checkpointer.restore(self.resume.content, ["optimization"])
            if self.resume.rebuilds_schedule:
                self.optimization.move_schedule(self.state.updates, self.total_steps)
            self.optimization.remember_options()
            if not self.start_iter:  # No `before_epoch` runs again.
                self._restore_hooks()

    def _restore_hooks(self) -> None:
        """Last, so that it undoes what running the phases again did to hooks, rates and logs."""
        resume, self.resume = self.resume, None
        if resume is not None and resume.is_ours:
            self.optimization.recall_options()
            self.calls.predecessors = facts.match_hooks(resume.facts["hooks"], self.facts["hooks"])
            self.calls.is_sharded = self.parallel.is_sharded
            self.checkpointer.restore(resume.content, ["storage", "open_row", "hooks"])

    def _was_finished(self) -> bool:
        """Whether an earlier job has done all that the config asks for."""
        earlier, state = self.run_dir.earlier, self.state
        ended_here = self.resume is None or (state.round_is_closed and state.global_step == earlier.get("step"))
        is_extended = earlier.get("length") != self.facts["length"] and not state.is_done()
        return earlier.get("status") == "finished" and ended_here and not (is_extended or self.cfg.test_only)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Open the folder and the logs. However the block ends, close the hooks and leave everything on disk."""
        self.run_log = RunLog(self.cfg, self.run_dir, self.logs, self.state, self.comm_info)
        with ExitStack() as stack:
            stack.callback(self._release)
            stack.enter_context(self.signals)
            stack.push(lambda _, error, __: self.run_log.close(error, self.calls, self._counted()))
            stack.enter_context(self.storage)
            stack.push(self._close_parts)
            self._open()
            with torch.autograd.set_detect_anomaly(self.cfg.detect_anomaly):
                yield
            self.flush_pending()

    def _open(self) -> None:
        cfg, resume, step = self.cfg, self.resume, self.global_step
        folder = comm.on_main(self.run_dir.open, self._written_config, self.facts, resume and resume.path, step)
        self.run_dir.path = self.run_dir.path or Path(folder)
        cfg.save_path = str(self.run_dir.path)
        self.checkpointer.saver = self.run_dir.build_saver(self.watchdog, self.parallel.is_sharded)
        self.sync.note_save()
        self.run_log.open(None if resume is None else resume.content.get("log_marks", {}))
        self.logs.is_repeating = resume is not None and resume.is_ours
        ranks = f" on {comm.get_world_size()} ranks" if self.parallel.is_distributed else ""
        logger.info(f"Run folder: {self.run_dir.location}  (seed {cfg.seed}, {self.device.type}{ranks})")
        logger.info(f"Data: {self.feed.describe()}")
        if resume is not None:
            logger.info(f"Resuming from {resume.path}, after step {step}.")
            if math.isfinite(self.best_metric_value) and not self.run_dir.store.named(BEST):
                logger.info(f"This folder gets a model_best only if the run beats its {self.best_metric_value:.4f}.")
        report_skipped(self.feed.batching.skipped, resume.facts if resume else {}, step, self.total_steps)

    def _counted(self) -> list[str]:
        return summary.counted_lines(self.counters.tags(), self.stepper.skipped, self.counters.bad_samples)

    def _close_parts(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Raises the first error of its own only if there is none already."""
        self.timer.switch(None)
        self.signals.stops_at_once = False
        own_writer = [] if isinstance(self.writer, Writer | None) else [getattr(self.writer, "close", dict)]
        late = []
        for close in (self.feed.close, self.checkpointer.wait, *own_writer):
            try:
                close()
            except Exception as caught:
                late.append(caught)
        late += filter(None, [self.calls.close(self.global_step)])
        has_failed = error is not None and not isinstance(error, Stopped)
        for further in late[0 if has_failed else 1 :]:
            logger.error("A further error came up while closing.", exc_info=further)
        if late and not has_failed:
            raise late[0]

    def close(self) -> None:
        """Release what a trainer holds that is not going to train."""
        self.feed.close()
        self.calls.close(self.global_step)
        self._release()

    def _release(self) -> None:
        self.watchdog.close()
        self.run_dir.release()

    # What a subclass may define.

    def build_model(self) -> torch.nn.Module:
        raise NotImplementedError

    def build_train_loader(self) -> Any:
        raise NotImplementedError

    def build_val_loader(self) -> Any:
        return None

    def build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.cfg.optimizer, self.module, self.cfg.param_dicts)

    def build_scheduler(self) -> Any:
        return build_scheduler(self.cfg.scheduler, self.optimizer, self.total_steps)

    def build_scaler(self) -> Any:
        is_half = self.cfg.enable_amp and self.cfg.amp_dtype == "float16"
        return torch.amp.GradScaler(self.device.type) if is_half else None

    def build_writer(self) -> Any:
        return Writer(self.logs) if self.parallel.is_main else None
