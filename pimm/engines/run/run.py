"""One job of a run: its folder, lock, `run.json`, log files, watchdog and signals."""

import logging
import math
import signal
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

import torch

from pimm.checkpoint.store import BEST
from pimm.config import Config
from pimm.config.run_record import records_in, run_of
from pimm.datasets.loading.feed import Feed
from pimm.engines.hooks.builder import identities
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.evaluating import result_is_averaged
from pimm.engines.loop.progress import Progress
from pimm.engines.loop.signals import Stopped, StopSignals
from pimm.engines.run import metadata, skips, splits, timing
from pimm.engines.run.checkpointer import Checkpointer, Destination
from pimm.engines.run.data_digest import DataDigest
from pimm.engines.run.remote import run_dir_of
from pimm.engines.run.resume import Resume, find_resume
from pimm.engines.run.summary import Summary
from pimm.parallel import Parallel
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import handler
from pimm.utils.records import Records, recording
from pimm.utils.watchdog import OperationWatchdog
from pimm.writers.opening import close_logs, open_logs

logger = logging.getLogger("pimm")

_SECONDS_BETWEEN_RECORDS = 10
_DATA_SLOWDOWN_TO_WARN = 1.6


class Run:
    """It is claimed, described, and then opened. Nothing is written before `open`.

    All ranks have one and call its methods together. Rank 0 alone writes.
    """

    def __init__(self, cfg: Config, progress: Progress) -> None:
        self._cfg = cfg
        self._progress = progress
        self.folder = run_dir_of(cfg)
        self.signals = StopSignals()
        self.watchdog = OperationWatchdog(**cfg.watchdog, name="Watchdog")
        self.timer = self.watchdog.timer()
        #: The checkpoint that this job continues.
        self.resume: Resume | None = None
        #: What the model and the data work out once for the run's whole life.
        self.records: Records = dict(cfg._records)
        self._given_eval_epoch = cfg.eval_epoch
        self._recorded_at = -math.inf
        self._has_advised = False
        self._release_folder = weakref.finalize(self, self.folder.release)

    # Before training.

    def claim(self) -> None:
        """Make sure that the folder is free, find the checkpoint to continue, and complete the config from it."""
        cfg = self._cfg
        self.folder.claim()
        self.resume = find_resume(cfg, self.folder.earlier, cfg.save_path and self.folder.location)
        saved = self._saved_metadata()
        metadata.inherit(cfg, self.folder.earlier | saved)
        metadata.keep_length_of_rounds(cfg, saved)
        self.records.update(records_in(saved))

    def _saved_metadata(self) -> metadata.Metadata:
        return {} if self.resume is None else self.resume.metadata

    @property
    def splits_streams(self) -> bool:
        """False for a run that began to read a stream whole on every rank, whose position would otherwise be lost."""
        saved = self._saved_metadata()
        return not saved or "stream_readers" in saved["signature"]

    def note_hooks(self, hooks: Sequence[HookBase]) -> None:
        """Take the identities of the config's hooks, before any other is added."""
        self._hook_identities = identities(hooks)

    def describe(
        self, parallel: Parallel, feed: Feed, optimizer: torch.optim.Optimizer, hooks: Sequence[HookBase]
    ) -> None:
        """Work out the metadata, and refuse a resume that it contradicts."""
        cfg = self._cfg
        saved = self._saved_metadata()
        self.watchdog.details["loading"] = feed.whereabouts
        self._stored_config = metadata.config_to_store(cfg, None if self.resume is None else saved)
        self.data = DataDigest({}, {})
        data_summary = comm.on_main(self._digest_data, feed)
        self.metadata = metadata.describe(self._stored_config, parallel, self._hook_identities) | {
            "signature": feed.signature() | {"optimizer_type": type(optimizer).__name__},
            "data": data_summary,
            "records": self.records,
            "result": {"ema": result_is_averaged(hooks)},
            "computed_from": sorted(cfg._computed_from),
            "given_eval_epoch": saved.get("given_eval_epoch", self._given_eval_epoch),
        }
        if self.resume is not None:
            self.metadata["run_id"] = saved.get("run_id")
            self.resume.compare(self.metadata)

    def _digest_data(self, feed: Feed) -> metadata.Metadata:
        self.data = DataDigest.of(feed.read_only_dataset)
        if self.resume is not None and not self._cfg.allow_changed_data:
            change = self.data.change_since(self.resume.metadata.get("data"), run_of(self.resume.path))
            if change is not None:
                raise ConfigError(
                    f"Cannot resume from {self.resume.path}: data.train is not what it was: {change}. "
                    f"{self.resume.way_on()} If you have only repaired a file, set allow_changed_data=True."
                )
        return self.data.summary

    def load_position(self, parallel: Parallel, feed: Feed) -> float:
        """Restore the weights, the counters and the data's position. Returns the best value of the metric so far."""
        resume = self.resume
        assert resume is not None
        resume.read(parallel.module, parallel.data, feed.steps_per_epoch)
        self._progress.load_state_dict(resume.state)
        if "loader" in resume.state:
            feed.load_state_dict(resume.state.pop("loader"))
        step = self._progress.global_step
        skips.check_in_time(feed.batching.skipped, resume.metadata, step)
        if self._cfg.test_only and self._cfg.resume is True and self.folder.earlier.get("step", 0) > step:
            raise ConfigError(
                f"test_only=True would rewind the run in {self.folder.location} to step {step}. "
                "Use pimm test, or name another save_path."
            )
        return resume.state.get("best_metric_value", -math.inf)

    def was_finished_earlier(self) -> bool:
        """Whether an earlier job has done all that the config asks for. It says so if it has."""
        earlier = self.folder.earlier
        progress = self._progress
        if earlier.get("status") != "finished" or self._cfg.test_only:
            return False
        if self.resume is not None and not (progress.round_is_closed and progress.global_step == earlier.get("step")):
            return False
        if earlier.get("length") != self.metadata["length"] and progress.has_steps_left():
            return False
        logger.info(f"The run in {self.folder.location} is finished. To train on, raise epoch or max_iter.")
        return True

    # Training.

    @contextmanager
    def open(self, summary: Summary, checkpointer: Checkpointer) -> Iterator[None]:
        """Open the folder and the logs. However the block ends, everything is left on disk."""
        self._summary = summary
        with ExitStack() as stack:
            stack.callback(self.release)
            stack.enter_context(self.signals)
            stack.enter_context(recording(self.records))
            stack.push(lambda _, error, __: self._close(error))
            self._open_folder()
            checkpointer.destination = Destination(
                self.folder.build_saver(self.watchdog, summary.parallel.is_sharded),
                self.metadata,
                summary.metrics.logs.mark,
                summary.hook_runner.shared_identities,
                self.timer,
            )
            splits.keep_in_folder(summary.stepper, Path(self._cfg.save_path))
            self._open_logs()
            with torch.autograd.set_detect_anomaly(self._cfg.detect_anomaly):
                yield

    def _open_folder(self) -> None:
        resumed = None if self.resume is None else self.resume.path
        step = self._progress.global_step
        path = comm.on_main(self.folder.open, self._stored_config, self.metadata, self.data, resumed, step)
        self.folder.path = self.folder.path or Path(path)
        self._cfg.save_path = str(self.folder.path)

    def _open_logs(self) -> None:
        """A resume first cuts what was logged after its checkpoint."""
        progress = self._progress
        summary = self._summary
        logs = summary.metrics.logs
        if comm.is_main_process():
            offsets = None if self.resume is None else self.resume.log_offsets
            open_logs(logs, self._cfg, lambda: timing.position_of(progress), offsets, progress.global_step)
        handler.started = True
        logs.step = progress.global_step + 1
        logs.is_repeating = self.resume is not None and self.resume.is_ours
        for line in summary.opening_lines(self._cfg, progress, self.folder.location):
            logger.info(line)
        if self.resume is not None:
            logger.info(f"Resuming from {self.resume.path}, after step {progress.global_step}.")
            if math.isfinite(summary.best.value) and not self.folder.store.named(BEST):
                logger.info(f"This folder gets a model_best only if the run beats its {summary.best.value:.4f}.")
        skips.announce(summary.feed.batching.skipped, progress.total_steps)

    def data_slowdown(self) -> float:
        return timing.slowdown_by_data(self.watchdog.timings)

    def note_progress(self, data_slowdown: float) -> None:
        """Keep `run.json` up to date, and say once if the data is slow."""
        if not comm.is_main_process():
            return
        if perf_counter() - self._recorded_at >= _SECONDS_BETWEEN_RECORDS:
            self._record("running")
        if data_slowdown >= _DATA_SLOWDOWN_TO_WARN and not self._has_advised:
            self._has_advised = True
            remedy = self._summary.feed.remedy(data_slowdown)
            logger.warning(f"{1 - 1 / data_slowdown:.0%} of the time goes on waiting for data. {remedy}")

    def stop(self, signal_number: int, failure: Exception | None) -> BaseException:
        """What to raise once a job has saved on a signal, or after a failed validation."""
        step = self._progress.global_step
        if failure is not None:
            return failure
        logger.info(f"Stopped by {signal.Signals(signal_number).name} after step {step}, which is saved.")
        return Stopped(signal_number)

    def end_training(self) -> None:
        """From here on a signal ends the job at once, since everything is saved."""
        if comm.get_world_size() > 1:  # The other ranks may be anywhere, so there is no closing together.
            self.signals.uninstall()
        else:
            self.signals.stop_at_once()

    def result(self) -> str:
        """Which weights are the run's result so far: "best" or "last"."""
        return self._summary.result(self._progress, self.folder.earlier)

    # After training.

    def _record(self, status: str, error: BaseException | None = None) -> None:
        self._recorded_at = perf_counter()
        self.folder.update(self._summary.record(status, error, self._progress, self.folder.earlier, self.metadata))

    def _close(self, error: BaseException | None) -> None:
        self.timer.switch(None)
        self.signals.stops_at_once = False
        has_failed = error is not None and not isinstance(error, Stopped)
        try:
            self._write_last_logs(error, has_failed)
        finally:
            close_logs(self._summary.metrics.logs, error if has_failed else None)
        self.folder.finish(has_failed)
        if not has_failed:
            comm.synchronize()  # The launcher ends all ranks as soon as one exits with a signal's status.

    def _write_last_logs(self, error: BaseException | None, has_failed: bool) -> None:
        logs = self._summary.metrics.logs
        logs.open_row(logs.step + 1)
        logs.flush(alone=has_failed)
        if logs.dispatcher is None:
            return
        logs.dispatcher.end_progress()
        logs.dispatcher.mark().result()  # No later job would write the last rows of a finished run.
        status = "finished"
        if error is not None:
            status = "failed" if has_failed else "stopped"
        if self._cfg.test_only:
            self._record(self.folder.earlier.get("status", status))
        else:
            self._record(status, error if has_failed else None)
        for line in self._summary.closing_lines(status, self._cfg, self._progress, self.folder):
            logger.info(line)

    def release(self) -> None:
        self.watchdog.close()
        self._release_folder()
