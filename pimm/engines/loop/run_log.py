"""Opens a job's logs, keeps `run.json` up to date, and ends the job with a summary."""

import logging
import math
from time import perf_counter
from typing import Any

from pimm.engines.build import summary
from pimm.engines.loop import best
from pimm.engines.loop.hook_runner import HookCalls
from pimm.engines.loop.progress import TrainState
from pimm.engines.loop.signals import Stopped
from pimm.engines.run.folder import RunDir
from pimm.utils import comm
from pimm.utils.logger import handler
from pimm.writers.buffer import LogBuffer
from pimm.writers.console import Progress
from pimm.writers.opening import close_logs, open_logs

logger = logging.getLogger("pimm")

_RECORD_SECONDS = 10


class RunLog:
    """All ranks have one, and rank 0 alone writes. `metric` holds the figure that chooses the best."""

    def __init__(self, cfg: Any, run_dir: RunDir, logs: LogBuffer, state: TrainState, metric: dict[str, Any]) -> None:
        self.cfg, self.run_dir, self.logs, self.state, self.metric = cfg, run_dir, logs, state, metric
        self._recorded_at = -math.inf

    def open(self, marks: dict[str, Any] | None) -> None:
        """With the `marks` of a checkpoint, first cut what was logged after it."""
        if comm.is_main_process():
            open_logs(self.logs, self.cfg, self._progress, marks, self.state.global_step)
        handler.started = True
        self.logs.step = self.state.global_step + 1

    def _progress(self) -> Progress:
        state = self.state
        return Progress(f"Epoch {state.round_index + 1}/{state.max_epoch or '?'}", state.global_step, state.total_steps)

    def record_if_due(self, calls: HookCalls) -> None:
        if comm.is_main_process() and perf_counter() - self._recorded_at >= _RECORD_SECONDS:
            self._record("running", calls)

    def _record(self, status: str, calls: HookCalls) -> None:
        value, self._recorded_at = float(self.state.best_metric_value), perf_counter()
        self.run_dir.update(
            status=status,
            step=self.state.global_step,
            total_steps=self.state.total_steps,
            best={"name": self.metric.get(best.NAME), "value": value} if math.isfinite(value) else None,
            time=summary.time_spent(calls, self.run_dir.earlier.get("time", {})),
        )

    def close(self, error: BaseException | None, calls: HookCalls, counted: list[str]) -> None:
        """`error` is what ended the job, and `counted` are lines about what it skipped."""
        status = "finished" if error is None else "stopped" if isinstance(error, Stopped) else "failed"
        try:
            self.logs.open_row(self.logs.step + 1)
            self.logs.flush(alone=status == "failed")
            if self.logs.dispatcher is not None:
                self.logs.dispatcher.end_progress()
                self.logs.dispatcher.mark().result()  # No later job would write the last rows of a finished run.
                self._record(self.run_dir.earlier.get("status", status) if self.cfg.test_only else status, calls)
                for line in self._last_lines(status, counted):
                    logger.info(line)
        finally:
            close_logs(self.logs, error if status == "failed" else None)
        self.run_dir.finish(status == "failed")
        if status != "failed":
            comm.synchronize()  # The launcher ends all ranks as soon as one exits with a signal's status.

    def _last_lines(self, status: str, counted: list[str]) -> list[str]:
        state, folder = self.state, self.run_dir.location
        if status == "failed":
            return [f"Failed after step {state.global_step}. The log is in {folder}."]
        lines = [*summary.time_lines(self.run_dir.record["time"]), *counted, *self.run_dir.last_lines()]
        if status == "stopped":
            return [*lines, f"To resume: {summary.resume_command(folder, self.cfg.overwrite)}"]
        result = f"Finished after {state.global_step} steps" + (f" ({state.stop_reason})" if state.stop_reason else "")
        if (last := self.metric.get(best.VALUE)) is not None:
            name = self.metric.get(best.NAME, "metric")
            result += f". Validation {name}: {float(last):.4f} when last run, {state.best_metric_value:.4f} at best"
        return [
            *lines,
            f"{result}.",
            f"Run folder: {folder}",
            f"To see the curves: {summary.curves_command(folder)}",
        ]
