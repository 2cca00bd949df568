"""One process's stretch of a run, from taking the folder to letting it go."""

import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pimm.checkpoint.store import BEST, CheckpointStore
from pimm.config import Config
from pimm.config.dump import dump_config, flatten
from pimm.engines import account
from pimm.engines.folder import RunFolder
from pimm.engines.resume import Resume, find_resume, hook_entries, load_initial_weights
from pimm.engines.saving import Checkpointer
from pimm.engines.signals import Stopped, StopSignals
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import handler
from pimm.writers.console import Progress
from pimm.writers.opening import close_logs, open_logs
from pimm.writers.writer import Writer

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase

logger = logging.getLogger("pimm")


class Job:
    checkpoints: Checkpointer

    def __init__(self, trainer: "TrainerBase") -> None:
        self.trainer = trainer
        self.signals = StopSignals()
        self.folder = RunFolder(trainer.cfg)
        self.length = [trainer.cfg.epoch, trainer.cfg.max_iter]
        self.resume: Resume | None = None
        self.facts: dict[str, Any] = {}
        self.was_finished = False
        self._earlier: dict[str, Any] = {}
        self._written = trainer.cfg

    # Before the folder exists.

    def locate(self) -> None:
        """Find out whether there is a run to continue, and take its seed."""
        cfg = self.trainer.cfg
        self._earlier = dict(comm.on_main(self.folder.claim))
        self.resume = find_resume(cfg, self._earlier.get("weight"))
        known = self._earlier | (self.resume.facts if self.resume else {})
        if "seed" in cfg._drawn and "seed" in known:
            cfg.seed = known["seed"]
        if cfg.use_wandb and cfg.wandb_run_id is None:
            cfg.wandb_run_id = known.get("wandb_run_id") or comm.broadcast(secrets.token_hex(4))

    def load(self) -> None:
        """Set the weights and the position, once everything is built."""
        trainer, cfg, resume = self.trainer, self.trainer.cfg, self.resume
        self._written = Config(cfg)
        self._written._import_dirs.extend(cfg._import_dirs)
        if resume is not None and cfg.resume is True:  # `weight` named the checkpoint, not the run's initial weights.
            self._written.weight = resume.facts.get("weight")
        self.facts = {
            "seed": cfg.seed,
            "wandb_run_id": cfg.wandb_run_id,
            "weight": self._written.weight and str(self._written.weight),
            "length": self.length,
            "world_size": comm.get_world_size(),
            "threads": torch.get_num_threads(),
            "device": trainer.device.type,
            "torch": str(torch.__version__),
            "signature": trainer.feed.signature() | {"optimizer.type": type(trainer.optimizer).__name__},
            "config": flatten(self._written),
            "hooks": hook_entries(trainer),
        }
        if resume is not None:
            resume.check(self.facts)
            resume.restore_position(trainer)
            if cfg.test_only and self._earlier.get("step", 0) > trainer.global_step and cfg.resume is True:
                raise ConfigError(
                    f"test_only=True would rewind the run in {cfg.save_path} to step {trainer.global_step}. "
                    "Use pimm test, or name another save_path."
                )
        elif cfg.weight is not None:
            load_initial_weights(trainer)
        earlier = self._earlier
        ended_here = resume is None or [trainer.global_step, trainer.round_is_closed] == [earlier.get("step"), True]
        is_extended = earlier.get("length") != self.length and not trainer.is_done()
        self.was_finished = earlier.get("status") == "finished" and ended_here and not (is_extended or cfg.test_only)

    # From making the folder to closing it.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Open the folder and the logs. However the block ends, close the hooks and leave everything on disk."""
        trainer = self.trainer
        with ExitStack() as stack:
            stack.callback(self.release)
            self.signals.install()
            stack.callback(self.signals.uninstall)
            stack.push(self._close_logs)
            stack.enter_context(trainer.storage)
            stack.push(self._close_run)
            self._open()
            with torch.autograd.set_detect_anomaly(trainer.cfg.detect_anomaly):
                yield
            trainer.meetings.settle()

    def _open(self) -> None:
        trainer, cfg, resume = self.trainer, self.trainer.cfg, self.resume
        cfg.save_path = comm.on_main(self.folder.create, resume is None)
        folder = Path(cfg.save_path)
        self.checkpoints = Checkpointer(trainer, folder)
        if trainer.is_main:
            self.folder.describe(dump_config(self._written), **self.facts, status="running", step=trainer.global_step)
            if resume is not None:
                CheckpointStore(folder / "model").rewind(trainer.global_step, resume.path)
            marks = resume.state.get("log_marks", {}) if resume else None
            open_logs(trainer.logs, cfg, self._progress, marks, trainer.global_step)
        handler.started = True
        trainer.logs.is_repeating = resume is not None and resume.is_ours
        trainer.logs.step = trainer.global_step + 1
        ranks = f" on {comm.get_world_size()} ranks" if trainer.is_distributed else ""
        logger.info(f"Run folder: {folder}  (seed {cfg.seed}, {trainer.device.type}{ranks})")
        logger.info(f"Data: {trainer.feed.describe()}")
        if resume is not None:
            logger.info(f"Resuming from {resume.path}, after step {trainer.global_step}.")
            if math.isfinite(trainer.best_metric_value) and not CheckpointStore(folder / "model").named(BEST):
                logger.info(f"This folder gets a model_best only if the run beats its {trainer.best_metric_value:.4f}.")

    def _progress(self) -> Progress:
        trainer = self.trainer
        return Progress(
            f"Epoch {trainer.epoch + 1}/{trainer.max_epoch or '?'}", trainer.global_step, trainer.total_steps
        )

    def _close_run(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Raises the first error of its own only if there is none already."""
        trainer, late = self.trainer, []
        trainer.lane.switch(None)
        self.signals.stops_at_once = False
        own_writer = [] if isinstance(trainer.writer, Writer | None) else [getattr(trainer.writer, "close", dict)]
        for close in (trainer.feed.close, self.wait, *own_writer):
            try:
                close()
            except Exception as caught:
                late.append(caught)
        late += filter(None, [trainer.calls.close(trainer.global_step)])
        has_failed = error is not None and not isinstance(error, Stopped)
        for further in late[0 if has_failed else 1 :]:
            logger.error("A further error came up while closing.", exc_info=further)
        if late and not has_failed:
            raise late[0]

    def _close_logs(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        trainer = self.trainer
        status = "finished" if error is None else "stopped" if isinstance(error, Stopped) else "failed"
        try:
            trainer.logs.open_row(trainer.logs.step + 1)
            trainer.logs.flush(alone=status == "failed")
            if trainer.logs.dispatcher is not None:
                trainer.logs.dispatcher.end_progress()
                self.record(self._earlier.get("status", status) if trainer.cfg.test_only else status)
                for line in account.last_lines(trainer, status, self.folder.record["time"]):
                    logger.info(line)
        finally:
            close_logs(trainer.logs, error if status == "failed" else None)
        if status != "failed":
            comm.synchronize()  # The launcher ends all ranks as soon as one exits with a signal's status.

    def record(self, status: str) -> None:
        """Bring `run.json` up to date. Rank 0 alone calls this."""
        trainer = self.trainer
        best = {"name": trainer.comm_info.get("current_metric_name"), "value": float(trainer.best_metric_value)}
        self.folder.update(
            status=status,
            step=trainer.global_step,
            total_steps=trainer.total_steps,
            best=best if math.isfinite(trainer.best_metric_value) else None,
            time=account.time_account(trainer.watchdog.timings, trainer.calls, self._earlier.get("time", {})),
        )

    def restore_optimizer(self) -> None:
        """After `before_train`. Between rounds nothing runs again, so the hooks' states follow at once."""
        if self.resume is not None:
            self.resume.restore_optimizer(self.trainer)
            if not self.trainer.start_iter:
                self.restore_hooks()

    def restore_hooks(self) -> None:
        resume, self.resume = self.resume, None
        if resume is not None:
            resume.restore_hooks(self.trainer)

    def end_training(self) -> None:
        """Once all is on disk, a signal has nothing to wait for. A resume runs `after_train` again."""
        self.restore_hooks()
        self.trainer.lane.switch("saving")
        self.trainer.wait_for_checkpoints()
        if self.trainer.is_distributed:  # The other ranks may be anywhere, so there is no closing together.
            self.signals.uninstall()
        else:
            self.signals.stop_at_once()

    def leave_finished(self) -> None:
        logger.info(f"The run in {self.trainer.cfg.save_path} is finished. To train on, raise epoch or max_iter.")
        self.trainer.calls.close(self.trainer.global_step)
        self.release()

    def release(self) -> None:
        self.trainer.watchdog.close()
        self.folder.release()

    def wait(self) -> None:
        """Return once this rank's saves are on disk."""
        if hasattr(self, "checkpoints"):
            self.checkpoints.saver.wait()
